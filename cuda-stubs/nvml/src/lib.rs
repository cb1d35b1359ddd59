//! A simulated `libnvidia-ml.so.1`, reading the same books as the simulated driver.
//!
//! As in the real one, `CUDA_VISIBLE_DEVICES` does not apply here.

#![allow(non_snake_case)]

mod library;

use library::{Device, INVALID_ARGUMENT, Listing, NOT_FOUND, NOT_SUPPORTED, Nvml, enter};
use sim_core::books::Account;
use sim_core::config::{device_name, driver_version, pci_bus};
use sim_core::ffi::{Error, In, Out, Status, finish};
use std::ffi::{CStr, c_char};

const INSUFFICIENT_SIZE: Error = 7;

/// Exports functions that need `nvmlInit`. Names joined by `|` share a body.
macro_rules! api {
    ($(fn $($name:ident)|+ ($($arg:tt)*) |$nvml:pat_param| $body:block)*) => {
        $(api!(@each [$($name)+] ($($arg)*) $nvml $body);)*
    };
    (@each [$($name:ident)+] $args:tt $nvml:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name $args -> i32 {
            finish(stringify!($name), enter(|$nvml| $body))
        }
    )+};
}

fn set_text(out: Out<c_char>, text: &str, capacity: u32) -> Status {
    if text.len() < capacity as usize {
        out.set_text(text, capacity as usize)
    } else {
        Err(INSUFFICIENT_SIZE)
    }
}

fn is_compute(account: &Account) -> bool {
    account.contexts_live > 0 || account.held_bytes > account.graphics_bytes
}

fn is_graphics(account: &Account) -> bool {
    account.graphics_bytes > 0
}

impl Nvml {
    /// Total, reserved, free and used bytes.
    fn memory(&self, handle: u64) -> Status<[u64; 4]> {
        let device = self.device(handle)?;
        let books = self.books();
        let sum = |figure: &dyn Fn(usize) -> u64| self.parts(device).map(figure).sum::<u64>();
        let usable = sum(&|gpu| self.config.gpus[gpu].total);
        let (reserved, used) = (sum(&|_| self.config.reserved), sum(&|gpu| books.used[gpu]));
        Ok([
            usable + reserved,
            reserved,
            usable.saturating_sub(used),
            used,
        ])
    }

    /// Fills records of `words` eight-byte words. A process that both computes and renders is in
    /// both lists, each time with all its memory.
    fn list(
        &self,
        handle: u64,
        count: Out<u32>,
        out: Out<u64>,
        words: usize,
        wanted: impl Fn(&Account) -> bool,
    ) -> Status {
        let device = self.device(handle)?;
        let room = count.get()? as usize;
        let books = self.books();
        let mut records = Vec::new();
        for gpu in self.parts(device) {
            let instances = self.config.gpus[gpu]
                .slice
                .map_or(u64::MAX, |slice| slice as u64);
            let holders = books.holders(gpu).filter(|(process, account)| {
                let hidden = self.listing == Listing::Container
                    && process.container != self.config.container;
                wanted(account) && !hidden
            });
            records.extend(holders.map(|(process, account)| {
                let bytes = account.held_bytes * u64::from(self.listing != Listing::ZeroBytes);
                [u64::from(process.pid) + self.pid_shift, bytes, instances, 0]
            }));
        }
        count.set(records.len() as u32)?;
        if records.len() > room {
            return Err(INSUFFICIENT_SIZE);
        }
        let flat = records.iter().flat_map(|record| &record[..words]);
        flat.enumerate()
            .try_for_each(|(i, &word)| out.set_at(i, word))
    }

    fn find(&self, out: Out<u64>, matches: impl Fn(Device) -> bool) -> Status {
        out.set(
            self.devices()
                .find(|&device| matches(device))
                .ok_or(NOT_FOUND)?
                .handle(),
        )
    }

    fn slices(&self, card: usize) -> usize {
        self.devices()
            .filter(|device| device.card == card && device.slice.is_some())
            .count()
    }
}

api! {
    fn nvmlSystemGetDriverVersion(out: Out<c_char>, capacity: u32) |_| {
        set_text(out, "595.0.0", capacity)
    }

    fn nvmlSystemGetCudaDriverVersion | nvmlSystemGetCudaDriverVersion_v2(out: Out<i32>) |_| {
        out.set(driver_version())
    }

    fn nvmlDeviceGetCount | nvmlDeviceGetCount_v2(out: Out<u32>) |n| {
        out.set(n.config.cards as u32)
    }

    fn nvmlDeviceGetHandleByIndex | nvmlDeviceGetHandleByIndex_v2(index: u32, out: Out<u64>) |n| {
        n.find(out, |device| device.card == index as usize).or(Err(INVALID_ARGUMENT))
    }

    fn nvmlDeviceGetHandleByUUID(uuid: In<c_char>, out: Out<u64>) |n| {
        let uuid = uuid.text()?;
        n.find(out, |device| n.config.uuid_text(device.card, device.slice) == uuid)
    }

    fn nvmlDeviceGetHandleByPciBusId | nvmlDeviceGetHandleByPciBusId_v2(id: In<c_char>, out: Out<u64>) |n| {
        let bus = id.text()?.rsplit(':').nth(1).and_then(|bus| usize::from_str_radix(bus, 16).ok());
        n.find(out, |device| Some(pci_bus(device.card)) == bus)
    }

    fn nvmlDeviceGetIndex(handle: u64, out: Out<u32>) |n| {
        out.set(n.device(handle)?.card as u32)
    }

    fn nvmlDeviceGetUUID(handle: u64, out: Out<c_char>, capacity: u32) |n| {
        let device = n.device(handle)?;
        set_text(out, &n.config.uuid_text(device.card, device.slice), capacity)
    }

    fn nvmlDeviceGetName(handle: u64, out: Out<c_char>, capacity: u32) |n| {
        set_text(out, device_name(n.device(handle)?.slice), capacity)
    }

    fn nvmlDeviceGetMemoryInfo(handle: u64, out: Out<[u64; 3]>) |n| {
        let [total, reserved, free, used] = n.memory(handle)?;
        out.set([total, free, reserved + used])
    }

    fn nvmlDeviceGetMemoryInfo_v2(handle: u64, out: Out<[u64; 5]>) |n| {
        const VERSION: u32 = 40 | 2 << 24;
        const VERSION_MISMATCH: Error = 25;
        if out.cast::<u32>().get()? != VERSION {
            return Err(VERSION_MISMATCH);
        }
        let [total, reserved, free, used] = n.memory(handle)?;
        out.set([VERSION.into(), total, reserved, free, used])
    }

    fn nvmlDeviceGetComputeRunningProcesses(handle: u64, count: Out<u32>, out: Out<u64>) |n| {
        n.list(handle, count, out, 2, |it| is_compute(it) && !n.config.mps)
    }

    fn nvmlDeviceGetComputeRunningProcesses_v2(handle: u64, count: Out<u32>, out: Out<u64>) |n| {
        n.list(handle, count, out, 3, |it| is_compute(it) && !n.config.mps)
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(handle: u64, count: Out<u32>, out: Out<u64>) |n| {
        n.list(handle, count, out, n.v3_words, |it| is_compute(it) && !n.config.mps)
    }

    fn nvmlDeviceGetMPSComputeRunningProcesses(handle: u64, count: Out<u32>, out: Out<u64>) |n| {
        n.list(handle, count, out, 2, |it| is_compute(it) && n.config.mps)
    }

    fn nvmlDeviceGetGraphicsRunningProcesses(handle: u64, count: Out<u32>, out: Out<u64>) |n| {
        n.list(handle, count, out, 2, is_graphics)
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v2(handle: u64, count: Out<u32>, out: Out<u64>) |n| {
        n.list(handle, count, out, 3, is_graphics)
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v3(handle: u64, count: Out<u32>, out: Out<u64>) |n| {
        n.list(handle, count, out, n.v3_words, is_graphics)
    }

    fn nvmlDeviceGetMigMode(handle: u64, current: Out<u32>, pending: Out<u32>) |n| {
        let enabled = n.slices(n.device(handle)?.card) > 0;
        current.set(enabled.into())?;
        pending.set(enabled.into())
    }

    fn nvmlDeviceGetMaxMigDeviceCount(handle: u64, out: Out<u32>) |n| {
        out.set(n.slices(n.device(handle)?.card) as u32)
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(handle: u64, index: u32, out: Out<u64>) |n| {
        let wanted = Device { slice: Some(index as usize), ..n.device(handle)? };
        n.find(out, |device| device == wanted)
    }

    fn nvmlDeviceIsMigDeviceHandle(handle: u64, out: Out<u32>) |n| {
        out.set(n.device(handle)?.slice.is_some().into())
    }

    fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle: u64, out: Out<u64>) |n| {
        out.set(Device { slice: None, ..n.device(handle)? }.handle())
    }
}

// PyTorch insists that these exist.
sim_core::fixed_status! { NOT_SUPPORTED =>
    nvmlDeviceGetNvLinkRemoteDeviceType nvmlDeviceGetNvLinkRemotePciInfo_v2 nvmlDeviceGetGpuFabricInfoV
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlErrorString(code: i32) -> *const c_char {
    let text: &CStr = match code {
        0 => c"Success",
        library::UNINITIALIZED => c"Uninitialized",
        INVALID_ARGUMENT => c"Invalid Argument",
        NOT_SUPPORTED => c"Not Supported",
        NOT_FOUND => c"Not Found",
        INSUFFICIENT_SIZE => c"Insufficient Size",
        library::DRIVER_NOT_LOADED => c"Driver Not Loaded",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}
