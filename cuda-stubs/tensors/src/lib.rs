//! Follows PyTorch's tensors on simulated GPUs. Only `gpuwatch fit` preloads it.
//!
//! It stands in for the function to which PyTorch's caching allocator reports each block. It clears
//! new blocks, keeps counts and tags for the job's Python, and logs the requests so that they can
//! be replayed for a card of another size.

mod log;
mod tags;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sim_core::LARGEST_REAL_COPY;

/// Above this size, dropping a block's pages is quicker than writing them.
const WRITTEN: u64 = 32 << 10;

/// For the whole process: the blocks ever allocated, the bytes of the live ones, and the most that
/// those have been since the reader last lowered it.
#[unsafe(export_name = "gpusim_tensor_counts")]
pub static COUNTS: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];

/// No kernel writes its result, which would otherwise read as whatever tensor was there before.
/// A larger block is never copied to the host.
///
/// # Safety
/// The range must be a block of a simulated GPU that nothing uses yet.
unsafe fn clear(address: u64, bytes: u64) {
    // SAFETY: the call has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let end = address + bytes;
    let whole = address.next_multiple_of(page)..end / page * page;
    // SAFETY: all three parts lie in the block, which is private anonymous memory of this process.
    unsafe {
        let zero = |from: u64, to: u64| std::ptr::write_bytes(from as *mut u8, 0, (to - from) as _);
        if bytes <= WRITTEN.max(2 * page) {
            return zero(address, end);
        }
        zero(address, whole.start);
        zero(whole.end, end);
        let length = (whole.end - whole.start) as usize;
        libc::madvise(whole.start as _, length, libc::MADV_DONTNEED);
    }
}

/// `c10::reportMemoryUsageToProfiler`. `bytes` is negative for a free, and `device` is the register
/// that holds a `c10::Device`: its type, its ordinal, and six bytes of anything.
///
/// # Safety
/// Only PyTorch's allocators may call it.
#[unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")]
pub unsafe extern "C" fn report(address: u64, bytes: i64, _: u64, reserved: u64, device: u64) {
    const CUDA: u8 = 1;
    let [CUDA, ordinal, ..] = device.to_le_bytes() else {
        return;
    };
    let [allocations, live, highest] = &COUNTS;
    let now = live
        .fetch_add(bytes as u64, Relaxed)
        .wrapping_add(bytes as u64);
    if bytes > 0 {
        tags::gpusim_set_tensor_tag(address, 0);
        allocations.fetch_add(1, Relaxed);
        highest.fetch_max(now, Relaxed);
        if bytes as u64 <= LARGEST_REAL_COPY {
            // SAFETY: the allocator has not handed the block out yet.
            unsafe { clear(address, bytes as u64) };
        }
    }
    log::block(ordinal, address, bytes, reserved);
}

/// The job has asked PyTorch to give back its cache.
#[unsafe(no_mangle)]
pub extern "C" fn gpusim_cache_emptied() {
    log::cache_emptied();
}
