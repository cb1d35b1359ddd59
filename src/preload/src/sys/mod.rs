//! The operating system, used in ways that a job cannot notice.
//!
//! Whatever can run on a job's thread makes raw system calls: the C library's wrappers are
//! cancellation points, and a thread must not be cancelled inside the recorder.

mod allocator;
pub mod environment;
pub mod fork_gate;
pub mod stderr;
pub mod thread;

use std::ffi::CStr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

pub use allocator::{ran_out_of_memory, reserve_memory};

pub const MILLISECOND: u64 = 1_000;
pub const SECOND: u64 = 1_000_000;

/// Puts `errno` back when it is dropped.
pub struct SavedErrno(Errno, i32);

impl SavedErrno {
    #[inline]
    pub fn new() -> Self {
        let errno = Errno::of_this_thread();
        Self(errno, errno.get())
    }

    pub fn value(&self) -> i32 {
        self.1
    }
}

impl Drop for SavedErrno {
    #[inline]
    fn drop(&mut self) {
        self.0.set(self.1);
    }
}

/// Where a thread has its `errno`. The pointer keeps this value on that thread.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Errno(NonNull<i32>);

impl Errno {
    #[inline]
    pub fn of_this_thread() -> Self {
        // SAFETY: the C library returns the calling thread's own, always valid, `errno`.
        Self(unsafe { NonNull::new_unchecked(libc::__errno_location()) })
    }

    #[inline(always)]
    pub fn get(self) -> i32 {
        // SAFETY: it is this thread's, which is still running.
        unsafe { self.0.read() }
    }

    #[inline(always)]
    pub fn set(self, value: i32) {
        // SAFETY: it is this thread's, which is still running.
        unsafe { self.0.write(value) }
    }
}

/// Locks, poisoned or not: a panic stops the recorder, and what still runs only winds down.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The same, but `None` if another thread has the lock.
#[inline]
pub fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        locked => locked.ok(),
    }
}

/// Starts loading an address's cache line. The address need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: the instruction is a hint, which every such processor has and which cannot fault.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, preserves_flags));
    }
}

/// Asks the kernel, since old C libraries cache a pid that is wrong after `vfork` or `clone`.
pub fn pid() -> u32 {
    // SAFETY: the call takes no arguments.
    unsafe { libc::syscall(libc::SYS_getpid) as u32 }
}

pub fn tid() -> u32 {
    // SAFETY: the call takes no arguments.
    unsafe { libc::syscall(libc::SYS_gettid) as u32 }
}

pub fn parent_pid() -> u32 {
    std::os::unix::process::parent_id()
}

fn clock(id: libc::clockid_t) -> u64 {
    let mut time = timespec(0);
    // SAFETY: `time` is a valid place for the result.
    unsafe { libc::clock_gettime(id, &mut time) };
    time.tv_sec as u64 * SECOND + time.tv_nsec as u64 / 1_000
}

/// Microseconds since boot.
pub fn now() -> u64 {
    clock(libc::CLOCK_BOOTTIME)
}

/// Microseconds since 1970.
pub fn wall_clock() -> u64 {
    clock(libc::CLOCK_REALTIME)
}

fn timespec(micros: u64) -> libc::timespec {
    libc::timespec {
        tv_sec: (micros / SECOND) as _,
        tv_nsec: (micros % SECOND * 1_000) as _,
    }
}

/// Sleeps while `word` is `expected`, for `micros` at most. It may return early. Signal-safe.
pub fn wait_while(word: &AtomicU32, expected: u32, micros: u64) {
    let operation = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: both pointers are valid for the length of the call.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            word.as_ptr(),
            operation,
            expected,
            &timespec(micros),
        )
    };
}

/// Wakes every thread in [`wait_while`] on `word`. Signal-safe.
pub fn wake_all(word: &AtomicU32) {
    let operation = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the pointer is valid for the length of the call.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, i32::MAX) };
}

/// Polls `ready` for `micros` at most, and says whether it came true. Signal-safe.
pub fn poll_for(micros: u64, mut ready: impl FnMut() -> bool) -> bool {
    if ready() {
        return true;
    }
    let deadline = now() + micros;
    while now() < deadline {
        wait_while(&AtomicU32::new(0), 0, 100);
        if ready() {
            return true;
        }
    }
    false
}

/// A soft resource limit; `None` if there is none.
pub fn limit(resource: libc::__rlimit_resource_t) -> Option<u64> {
    let mut limit = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: 0,
    };
    // SAFETY: `limit` is a valid place for the result.
    unsafe { libc::getrlimit(resource, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

/// The size and the free bytes of the file system that holds `path`.
pub fn space(path: &Path) -> Option<(u64, u64)> {
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes()).ok()?;
    // SAFETY: all zeros is a valid `statvfs`, and both pointers are valid for the call.
    let stat = unsafe {
        let mut stat: libc::statvfs = std::mem::zeroed();
        (libc::statvfs(path.as_ptr(), &mut stat) == 0).then_some(stat)
    }?;
    let bytes = |blocks: u64| blocks.saturating_mul(stat.f_frsize);
    (stat.f_blocks > 0).then(|| (bytes(stat.f_blocks), bytes(stat.f_bavail)))
}

/// The device and inode of an open descriptor.
pub fn file_identity(descriptor: i32) -> Option<(u64, u64)> {
    // SAFETY: all zeros is a valid `stat`, and the pointer is valid for the call.
    unsafe {
        let mut stat: libc::stat = std::mem::zeroed();
        (libc::fstat(descriptor, &mut stat) == 0).then_some((stat.st_dev, stat.st_ino))
    }
}

/// Gives `visit` the names in a directory, until it returns false. `opendir` would call another
/// preload's `malloc`.
pub fn each_entry(directory: &Path, mut visit: impl FnMut(&str) -> bool) {
    /// The places in a `linux_dirent64` of its length and of its name.
    const LENGTH: usize = 16;
    const NAME: usize = 19;
    let mut options = std::fs::File::options();
    let Ok(listing) = options
        .read(true)
        .custom_flags(libc::O_DIRECTORY)
        .open(directory)
    else {
        return;
    };
    let (call, listing, mut buffer) = (libc::SYS_getdents64, listing.as_raw_fd(), vec![0u8; 8192]);
    // SAFETY: the pointer and length describe `buffer`.
    let fill = |buffer: &mut [u8]| unsafe {
        libc::syscall(call, listing, buffer.as_mut_ptr(), buffer.len())
    };
    while let filled @ 1.. = fill(&mut buffer) {
        let mut rest = &buffer[..filled as usize];
        while rest.len() > NAME {
            let name = CStr::from_bytes_until_nul(&rest[NAME..]).unwrap_or_default();
            if !visit(name.to_str().unwrap_or_default()) {
                return;
            }
            rest = &rest[u16::from_ne_bytes([rest[LENGTH], rest[LENGTH + 1]]).into()..];
        }
    }
}

/// The names in a directory that are numbers.
pub fn numbered_entries(directory: &str) -> Vec<u32> {
    let mut numbers = Vec::new();
    each_entry(Path::new(directory), |name| {
        numbers.extend(name.parse::<u32>().ok());
        true
    });
    numbers
}
