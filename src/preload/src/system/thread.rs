//! Threads: what the recorder keeps for each of the job's, and how it starts its own.

use std::arch::asm;
use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{io, mem, ptr};

use super::hot::rarely;
use crate::hash::mix;
use crate::recorder::ThreadContexts;

/// Has no destructor, so hooks work in other thread destructors and in exit handlers.
#[repr(C, align(64))]
pub struct Thread {
    /// The thread is in a hook, or is the recorder's own. Nested calls pass through: they come
    /// from another interposer or from the driver, and would count twice.
    pub inside: Cell<bool>,
    label: Cell<Label>,
    /// Null until it is first needed.
    errno: Cell<*mut i32>,
    pub contexts: ThreadContexts,
}

/// Who a thread is.
#[derive(Clone, Copy)]
pub struct Label {
    /// Zero until it has been asked for.
    pub tid: u32,
    pub main: bool,
    pub autograd: bool,
    /// Set only in a copy, for a request that is made while a graph is captured.
    pub capturing: bool,
    /// Equal for threads that are alike as call sites.
    pub key: u64,
    name: [u8; 16],
}

const UNLABELLED: Label = Label {
    tid: 0,
    main: false,
    autograd: false,
    capturing: false,
    key: 0,
    name: [0; 16],
};

impl Label {
    pub fn while_capturing(self) -> Self {
        Self {
            capturing: true,
            key: self.key ^ 1 << 63,
            ..self
        }
    }

    pub fn name(&self) -> Option<String> {
        let name = CStr::from_bytes_until_nul(&self.name).ok()?;
        (!name.is_empty()).then(|| name.to_string_lossy().into_owned())
    }
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            inside: Cell::new(false),
            contexts: ThreadContexts::new(),
            label: Cell::new(UNLABELLED),
            errno: Cell::new(ptr::null_mut()),
        }
    };
}

/// How far `THREAD` is from every thread's pointer, which saves a call to the loader. Zero until
/// that is known, and for good if the library was opened by hand and has no fixed place.
#[unsafe(link_section = ".hot_words")]
static OFFSET: AtomicUsize = AtomicUsize::new(0);

#[inline(always)]
fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: each is how the processor's ELF ABI gives the thread pointer, which never changes.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, pure, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, pure, preserves_flags));
    }
    pointer
}

impl Thread {
    #[inline(always)]
    pub fn current() -> &'static Self {
        let address = match OFFSET.load(Relaxed) {
            0 => Self::ask_loader(),
            offset => thread_pointer().wrapping_add(offset),
        };
        // SAFETY: either way it is this thread's `THREAD`. That is never dropped, and it is not
        // `Sync`, so the reference cannot reach another thread and outlive this one.
        unsafe { &*ptr::with_exposed_provenance(address) }
    }

    #[cold]
    #[inline(never)]
    fn ask_loader() -> usize {
        THREAD.with(|thread| ptr::from_ref(thread).expose_provenance())
    }

    /// Sets `OFFSET` if there is one. It is for the recorder's own threads: the C library carves
    /// the fixed thread-locals out of their stack's mapping, and the others out of the heap.
    fn learn_offset() {
        let (address, mut start, mut size) = (Self::ask_loader(), ptr::null_mut(), 0);
        // SAFETY: the attributes are read and destroyed only once they have been filled in.
        unsafe {
            let mut attributes = mem::zeroed();
            if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) == 0 {
                libc::pthread_attr_getstack(&attributes, &mut start, &mut size);
                libc::pthread_attr_destroy(&mut attributes);
            }
        }
        if (start.addr()..start.addr() + size).contains(&address) {
            OFFSET.store(address.wrapping_sub(thread_pointer()), Relaxed);
        }
    }

    /// Like a `SavedErrno`, without its call into the C library and with nothing to drop.
    #[inline(always)]
    pub fn keeping_errno<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: the C library returns the calling thread's own `errno`, which never moves.
        unsafe {
            if self.errno.get().is_null() {
                rarely();
                self.errno.set(libc::__errno_location());
            }
            let before = *self.errno.get();
            let result = work();
            *self.errno.get() = before;
            result
        }
    }

    #[inline]
    pub fn label(&self) -> Label {
        self.known_label().unwrap_or_else(|| self.fresh_label())
    }

    #[inline(always)]
    pub fn known_label(&self) -> Option<Label> {
        Some(self.label.get()).filter(|label| label.tid != 0)
    }

    /// Asks the kernel again: threads can rename themselves.
    #[cold]
    pub fn fresh_label(&self) -> Label {
        let mut name = [0; 16];
        // SAFETY: the kernel writes 16 bytes at most.
        unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
        let (tid, bits) = (super::tid(), u128::from_ne_bytes(name));
        let main = tid == super::pid();
        let autograd = self.label.get().autograd || name.starts_with(b"pt_autograd");
        let key =
            mix(bits as u64, (bits >> 64) as u64) ^ u64::from(main) ^ u64::from(autograd) << 62;
        self.label.set(Label {
            tid,
            main,
            autograd,
            capturing: false,
            key,
            name,
        });
        self.label.get()
    }

    /// For a thread of autograd's that its name does not give away.
    pub fn mark_as_autograd(&self) -> Label {
        self.label.set(Label {
            autograd: true,
            ..self.label.get()
        });
        self.fresh_label()
    }

    /// The thread that forked is a new thread in a new process.
    pub fn after_fork_in_child(&self) {
        self.label.set(UNLABELLED);
        self.contexts.forget();
    }
}

/// Blocks every signal on this thread until it is dropped.
pub struct BlockedSignals(libc::sigset_t);

impl BlockedSignals {
    pub fn all() -> Self {
        // SAFETY: all zeros is a valid signal set, and the pointers are valid for the calls.
        unsafe {
            let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
            Self(before)
        }
    }

    /// Takes back a signal that this thread has just caused.
    pub fn discard(&self, signal: i32) {
        let (set, at_once) = (1u64 << (signal - 1), super::timespec(0));
        // SAFETY: the kernel's signal set is the eight bytes given; the info pointer may be null.
        unsafe { libc::syscall(libc::SYS_rt_sigtimedwait, &set, 0usize, &at_once, 8usize) };
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: the set is the one that `pthread_sigmask` returned.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
    }
}

type Work = (&'static CStr, Box<dyn FnOnce() + Send>);

/// One of the recorder's threads.
pub struct Spawned(libc::pthread_t);

impl Spawned {
    pub fn join(self) {
        // SAFETY: the thread is joinable, and this consumes its only handle.
        unsafe { libc::pthread_join(self.0, ptr::null_mut()) };
    }
}

/// Starts a thread that never takes one of the job's signals.
pub fn spawn(name: &'static CStr, work: impl FnOnce() + Send + 'static) -> io::Result<Spawned> {
    extern "C" fn run(work: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` gave this thread sole ownership of the box.
        let (name, work) = *unsafe { Box::from_raw(work.cast::<Work>()) };
        // SAFETY: the name is a C string.
        unsafe { libc::prctl(libc::PR_SET_NAME, name.as_ptr()) };
        Thread::current().inside.set(true);
        Thread::learn_offset();
        crate::recorder::contain(work);
        ptr::null_mut()
    }

    let work: *mut Work = Box::into_raw(Box::new((name, Box::new(work))));
    let _blocked = BlockedSignals::all();
    // SAFETY: the attributes are initialised before use, and `run` takes over `work`.
    let (error, thread) = unsafe {
        let (mut attributes, mut thread) = (mem::zeroed(), mem::zeroed());
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setstacksize(&mut attributes, 2 << 20);
        let error = libc::pthread_create(&mut thread, &attributes, run, work.cast());
        libc::pthread_attr_destroy(&mut attributes);
        (error, thread)
    };
    if error == 0 {
        Ok(Spawned(thread))
    } else {
        Err(io::Error::from_raw_os_error(error))
    }
}

/// Gives the calling thread an empty descriptor table of its own, where the kernel allows it.
/// The program then cannot close or replace its descriptors, run it out of them, or inherit them.
pub fn own_descriptor_table() -> bool {
    // SAFETY: the call unshares the table before it closes anything, so only copies are closed.
    if unsafe {
        libc::syscall(
            libc::SYS_close_range,
            0,
            u32::MAX,
            libc::CLOSE_RANGE_UNSHARE,
        )
    } == 0
    {
        return true;
    }
    // Before Linux 5.9 the copies have to be listed and closed one by one: a kept copy of a
    // pipe's end would hang its reader.
    let listing = format!("/proc/self/task/{}/fd", super::tid());
    // SAFETY: unsharing affects this thread alone, and descriptor 0 is then a copy. Closing it
    // makes room for the listing's own.
    let unshared = std::path::Path::new(&listing).exists()
        && unsafe {
            libc::unshare(libc::CLONE_FILES) == 0 && {
                libc::close(0);
                true
            }
        };
    if unshared {
        for descriptor in super::procfs::numbered_entries(&listing) {
            // SAFETY: the table is this thread's own, and nothing in it is in use.
            unsafe { libc::close(descriptor as i32) };
        }
    }
    unshared
}
