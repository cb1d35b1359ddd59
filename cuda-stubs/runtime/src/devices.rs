//! The current device, lazy contexts, and device properties.
//!
//! A thread's device is that of its current driver context, and 0 while it has none. Since CUDA 12
//! `cudaSetDevice` opens the primary context at once. Queries about devices open nothing.

use crate::driver::{Driver, driver};
use crate::errors::INVALID_DEVICE;
use sim_core::books::MAX_GPUS;
use sim_core::ffi::{Out, Status, fetch};
use std::cell::Cell;
use std::ffi::c_char;
use std::sync::{Mutex, PoisonError};

/// By ordinal, the primary context that the runtime has retained, or 0.
static PRIMARIES: [Mutex<u64>; MAX_GPUS] = [const { Mutex::new(0) }; MAX_GPUS];

thread_local! {
    /// The device for a thread that has no context: 0, or the one that it has just reset.
    static FALLBACK: Cell<i32> = const { Cell::new(0) };
}

fn with_primary<T>(device: i32, action: impl FnOnce(&mut u64) -> Status<T>) -> Status<T> {
    let slot = usize::try_from(device)
        .ok()
        .and_then(|i| PRIMARIES.get(i))
        .ok_or(INVALID_DEVICE)?;
    action(&mut slot.lock().unwrap_or_else(PoisonError::into_inner))
}

fn primary(driver: &Driver, device: i32) -> Status<u64> {
    with_primary(device, |context| {
        if *context == 0 {
            *context = fetch(|out| driver.retain_primary(out, device))?;
        }
        Ok(*context)
    })
}

fn current_device(driver: &Driver) -> Status<i32> {
    match fetch(|out| driver.cuCtxGetCurrent(out))? {
        0 => Ok(FALLBACK.get()),
        _ => fetch(|out| driver.cuCtxGetDevice(out)),
    }
}

/// The driver, once this thread has a context to work in.
pub fn in_context() -> Status<&'static Driver> {
    let driver = driver()?;
    if fetch(|out| driver.cuCtxGetCurrent(out))? == 0 {
        driver.cuCtxSetCurrent(primary(driver, FALLBACK.get())?)?;
    }
    Ok(driver)
}

/// `cudaDeviceProp` as of CUDA 13.
type Properties = [u8; 1008];

/// Where each device attribute goes in the properties: (offset, attribute). All are
/// little-endian, so the fields of eight bytes need only their low half.
const PROPERTY_FIELDS: [(usize, i32); 32] = [
    (296, 8),
    (304, 12),
    (308, 10),
    (312, 11),
    (320, 1),
    (324, 2),
    (328, 3),
    (332, 4),
    (336, 5),
    (340, 6),
    (344, 7),
    (352, 9),
    (360, 75),
    (364, 76),
    (368, 14),
    (384, 16),
    (392, 19),
    (560, 31),
    (568, 33),
    (588, 41),
    (592, 37),
    (596, 38),
    (604, 39),
    (608, 78),
    (624, 81),
    (632, 82),
    (636, 83),
    (668, 95),
    (672, 97),
    (688, 106),
    (704, 99),
    (720, 115),
];

fn properties(driver: &Driver, device: i32) -> Status<Properties> {
    let mut all = [0; size_of::<Properties>()];
    let mut put = |at: usize, bytes: &[u8]| all[at..at + bytes.len()].copy_from_slice(bytes);
    put(
        0,
        fetch(|out: Out<[[u8; 16]; 16]>| driver.cuDeviceGetName(out.cast(), 256, device))?
            .as_flattened(),
    );
    put(256, &fetch(|out| driver.cuDeviceGetUuid(out, device))?);
    put(
        288,
        &fetch(|out| driver.cuDeviceTotalMem(out, device))?.to_le_bytes(),
    );
    for (at, which) in PROPERTY_FIELDS {
        put(
            at,
            &fetch(|out| driver.cuDeviceGetAttribute(out, which, device))?.to_le_bytes(),
        );
    }
    Ok(all)
}

api! {
    fn cudaGetDeviceCount(out: Out<i32>) {
        out.set(0)?;
        driver()?.cuDeviceGetCount(out)
    }

    fn cudaGetDevice(out: Out<i32>) {
        out.set(current_device(driver()?)?)
    }

    fn cudaSetDevice(device: i32) {
        let driver = driver()?;
        driver.cuCtxSetCurrent(primary(driver, device)?)
    }

    /// Unlike the real one, it leaves other threads on the device to call `cudaSetDevice` again.
    fn cudaDeviceReset() {
        let driver = driver()?;
        let device = current_device(driver)?;
        with_primary(device, |context| {
            driver.cuDevicePrimaryCtxReset(device)?;
            if std::mem::take(context) == 0 { Ok(()) } else { driver.cuDevicePrimaryCtxRelease(device) }
        })?;
        FALLBACK.set(device);
        driver.cuCtxSetCurrent(0)
    }

    fn cudaDeviceSynchronize() {
        in_context()?.cuCtxSynchronize()
    }

    fn cudaDeviceGetLimit(out: Out<u64>, which: i32) {
        in_context()?.cuCtxGetLimit(out, which)
    }

    fn cudaDeviceSetLimit(which: i32, bytes: u64) {
        in_context()?.cuCtxSetLimit(which, bytes)
    }

    fn cudaGetDeviceProperties(out: Out<Properties>, device: i32) {
        out.set(properties(driver()?, device)?)
    }

    fn cudaDeviceGetAttribute(out: Out<i32>, which: i32, device: i32) {
        driver()?.cuDeviceGetAttribute(out, which, device)
    }

    fn cudaDeviceGetPCIBusId(out: Out<c_char>, length: i32, device: i32) {
        driver()?.cuDeviceGetPCIBusId(out, length, device)
    }

    fn cudaDeviceCanAccessPeer(out: Out<i32>, device: i32, peer: i32) {
        driver()?.cuDeviceCanAccessPeer(out, device, peer)
    }

    /// The driver joins two contexts, so this opens the peer's.
    fn cudaDeviceEnablePeerAccess(peer: i32, flags: u32) {
        let driver = in_context()?;
        driver.cuCtxEnablePeerAccess(primary(driver, peer)?, flags)
    }

    /// For the same reason, this opens both devices' contexts.
    fn cudaMemcpyPeerAsync(to: u64, to_device: i32, from: u64, from_device: i32, bytes: u64, stream: u64) {
        let driver = in_context()?;
        primary(driver, to_device)?;
        primary(driver, from_device)?;
        driver.cuMemcpyAsync(to, from, bytes, stream)
    }
}
