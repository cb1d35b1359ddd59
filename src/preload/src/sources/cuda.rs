//! The recorder's own questions to the driver. None changes its state. A driver that lacks a
//! function, or fails it, gives `None`.
//!
//! They are asked on the job's thread inside a hook, where the driver is known to be loaded.

use std::ffi::CStr;

use gpuwatch_trace::{Gpu, GpuMemory, Micros, Ordinal};

pub use gpuwatch_trace::results::{NO_DEVICE, OUT_OF_MEMORY, SUCCESS};

use crate::elf::{Scope, Symbol, objects};

/// A `CUresult`.
pub type Status = i32;
/// A context, stream, pool, array or other opaque pointer of the driver's.
pub type Handle = usize;

/// Calls a driver function, declared by its arguments' types. True if it exists and succeeds.
macro_rules! ask {
    ($name:literal ($($argument:expr => $type:ty),*)) => {{
        static SYMBOL: Symbol = Symbol::new($name, Scope::Driver);
        // SAFETY: each use gives the documented signature, with pointers to its own live locals.
        let function = unsafe { SYMBOL.function::<unsafe extern "C" fn($($type),*) -> Status>() };
        // SAFETY: as above.
        function.is_some_and(|function| unsafe { function($($argument),*) } == SUCCESS)
    }};
}

/// A function whose first argument is its one result.
macro_rules! get {
    ($name:literal -> $result:ty $(, $argument:expr => $type:ty)*) => {{
        let mut result = <$result>::default();
        ask!($name(&mut result => *mut $result $(, $argument => $type)*)).then_some(result)
    }};
}

/// Runs queries that could otherwise invalidate another thread's graph capture.
fn relaxed<T>(query: impl FnOnce() -> T) -> T {
    const RELAXED: i32 = 2;
    let exchange = |mode: &mut i32| ask!(c"cuThreadExchangeStreamCaptureMode"(mode => *mut i32));
    let mut mode = RELAXED;
    let exchanged = exchange(&mut mode);
    let answer = query();
    if exchanged {
        exchange(&mut mode);
    }
    answer
}

/// An address in the driver's code.
pub fn location() -> Option<usize> {
    static INIT: Symbol = Symbol::new(c"cuInit", Scope::Driver);
    INIT.address()
}

pub fn version() -> Option<i32> {
    get!(c"cuDriverGetVersion" -> i32)
}

pub fn device_count() -> Option<u32> {
    get!(c"cuDeviceGetCount" -> i32)?.try_into().ok()
}

fn text(buffer: &[u8]) -> Option<String> {
    let text = CStr::from_bytes_until_nul(buffer)
        .ok()
        .filter(|text| !text.is_empty())?;
    Some(text.to_string_lossy().into_owned())
}

/// WSL2's driver lies in a folder of its own, and reaches Windows through `libdxcore.so`.
fn is_under_wsl() -> bool {
    let is_wsls =
        |path: &[u8]| path.starts_with(b"/usr/lib/wsl/") || path.ends_with(b"/libdxcore.so");
    objects::find(|object| is_wsls(object.path.to_bytes()).then_some(())).is_some()
}

pub fn describe(t: Micros, gpu: Ordinal) -> Gpu {
    const INTEGRATED: i32 = 18;
    const MAJOR: i32 = 75;
    const MINOR: i32 = 76;
    const MPS_ENABLED: i32 = 133;
    let device = get!(c"cuDeviceGet" -> i32, gpu as i32 => i32).unwrap_or(gpu as i32);
    let card = get!(c"cuDeviceGetUuid" -> [u8; 16], device => i32);
    let instance = get!(c"cuDeviceGetUuid_v2" -> [u8; 16], device => i32);
    let is_mig = card
        .zip(instance)
        .is_some_and(|(card, instance)| card != instance);
    let uuid = instance.or(card).map(|bytes| {
        let hex = format!("{:032x}", u128::from_be_bytes(bytes));
        let prefix = if is_mig { "MIG" } else { "GPU" };
        [
            prefix,
            &hex[..8],
            &hex[8..12],
            &hex[12..16],
            &hex[16..20],
            &hex[20..],
        ]
        .join("-")
    });
    let (mut name, mut pci) = ([0u8; 128], [0u8; 32]);
    let named = ask!(c"cuDeviceGetName"(name.as_mut_ptr() => *mut u8, 127 => i32, device => i32));
    let placed =
        ask!(c"cuDeviceGetPCIBusId"(pci.as_mut_ptr() => *mut u8, 31 => i32, device => i32));
    let digit = |attribute| {
        u8::try_from(get!(c"cuDeviceGetAttribute" -> i32, attribute => i32, device => i32)?).ok()
    };
    let has =
        |attribute| get!(c"cuDeviceGetAttribute" -> i32, attribute => i32, device => i32) > Some(0);
    Gpu {
        t,
        gpu,
        uuid,
        name: text(&name).filter(|_| named),
        total_bytes: get!(c"cuDeviceTotalMem_v2" -> u64, device => i32),
        pci: text(&pci).filter(|_| placed),
        capability: (digit(MAJOR).zip(digit(MINOR)))
            .map(|(major, minor)| u32::from(major) * 10 + u32::from(minor)),
        memory: match has(INTEGRATED) {
            true => GpuMemory::Shared,
            false if is_under_wsl() => GpuMemory::Wsl,
            false => GpuMemory::Dedicated,
        },
        mps: has(MPS_ENABLED),
    }
}

/// The calling thread's context; 0 if it has none.
#[inline]
pub fn current_context() -> Option<Handle> {
    get!(c"cuCtxGetCurrent" -> Handle)
}

pub fn current_gpu() -> Option<Ordinal> {
    let device =
        get!(c"cuCtxGetDevice" -> i32).or_else(|| get!(c"cuCtxGetDevice_v2" -> i32, 0 => Handle));
    device?.try_into().ok()
}

pub fn primary_is_active(gpu: Ordinal) -> Option<bool> {
    let (mut flags, mut active) = (0u32, 0i32);
    ask!(c"cuDevicePrimaryCtxGetState"(gpu as i32 => i32, &mut flags => *mut u32, &mut active => *mut i32))
        .then_some(active != 0)
}

pub fn context_of_stream(stream: Handle) -> Option<Handle> {
    relaxed(|| {
        let mut context = 0;
        ask!(c"cuStreamGetCtx"(stream => Handle, &mut context => *mut Handle)).then_some(context)
    })
}

/// The free and total bytes of the current context's GPU.
pub fn memory_info() -> Option<(u64, u64)> {
    let (mut free, mut total) = (0, 0);
    relaxed(|| ask!(c"cuMemGetInfo_v2"(&mut free => *mut u64, &mut total => *mut u64)))
        .then_some((free, total))
}

/// The size of the allocation that holds `address`.
pub fn allocation_size(address: u64) -> Option<u64> {
    let (mut base, mut size) = (0, 0);
    relaxed(|| ask!(c"cuMemGetAddressRange_v2"(&mut base => *mut u64, &mut size => *mut u64, address => u64)))
        .then_some(size)
}

/// The pools that a GPU has without the program making any.
pub fn standing_pools(gpu: Ordinal) -> [Option<Handle>; 2] {
    relaxed(|| {
        let default = get!(c"cuDeviceGetDefaultMemPool" -> Handle, gpu as i32 => i32);
        [
            default,
            get!(c"cuDeviceGetMemPool" -> Handle, gpu as i32 => i32),
        ]
    })
}

pub fn gpu_of_pointer(address: u64) -> Option<Ordinal> {
    const DEVICE_ORDINAL: i32 = 9;
    relaxed(|| get!(c"cuPointerGetAttribute" -> i32, DEVICE_ORDINAL => i32, address => u64))?
        .try_into()
        .ok()
}

pub fn pool_reserved(pool: Handle) -> Option<u64> {
    const RESERVED_MEM_CURRENT: i32 = 5;
    let mut bytes = 0;
    relaxed(|| ask!(c"cuMemPoolGetAttribute"(pool => Handle, RESERVED_MEM_CURRENT => i32, &mut bytes => *mut u64)))
        .then_some(bytes)
}

/// How `CUmemAllocationProp` and `CUmemPoolProps` both start.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Placement {
    allocation_type: i32,
    handle_types: i32,
    location_type: i32,
    location_id: i32,
}

impl Placement {
    /// `None` for memory on the host.
    pub fn gpu(self) -> Option<Ordinal> {
        const DEVICE: i32 = 1;
        // A part of a device. The id's first byte is the device, and its second the part.
        const DEVICE_LOCALITY_DOMAIN: i32 = 6;
        match self.location_type {
            DEVICE => self.location_id.try_into().ok(),
            DEVICE_LOCALITY_DOMAIN => Some(self.location_id.to_ne_bytes()[0].into()),
            _ => None,
        }
    }
}

pub fn placement_of(allocation: u64) -> Option<Placement> {
    // Four times the size of today's `CUmemAllocationProp`.
    let properties = relaxed(
        || get!(c"cuMemGetAllocationPropertiesFromHandle" -> [Placement; 8], allocation => u64),
    );
    Some(properties?[0])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_of_a_device_is_on_that_device_and_a_numa_node_is_not() {
        let gpu = |location_type, location_id| {
            Placement {
                location_type,
                location_id,
                ..Placement::default()
            }
            .gpu()
        };
        assert_eq!(
            [gpu(1, 3), gpu(6, 0x0103), gpu(3, 1)],
            [Some(3), Some(3), None]
        );
    }
}
