//! What the recorder keeps for each of the job's threads.

use std::cell::Cell;

use super::censuses::Raised;
use super::contexts::ContextStack;
use super::making::Making;
use crate::stack::Label;

/// Has no destructor, so hooks work in other thread destructors and in exit handlers.
/// What every hook reads comes first.
#[repr(C)]
pub struct Thread {
    /// The thread is in a hook, or is the recorder's own. Nested calls pass through: they come
    /// from another interposer or from the driver, and would count twice.
    pub inside: Cell<bool>,
    /// It is the thread that writes the trace, and so cannot wait for that.
    pub is_writer: Cell<bool>,
    label: Cell<Label>,
    pub making: Cell<Making>,
    pub contexts: ContextStack,
    pub raised: Cell<Option<Raised>>,
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            inside: Cell::new(false),
            is_writer: Cell::new(false),
            raised: Cell::new(None),
            making: Cell::new(Making::NOTHING),
            contexts: ContextStack::new(),
            label: Cell::new(Label::UNKNOWN),
        }
    };
}

// A word for each thread, at an offset that is fixed as the library is loaded. Rust's own
// thread-locals cost a shared library a call into the loader at each use.
#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".balign 8",
    ".globl gpuwatch_thread",
    ".hidden gpuwatch_thread",
    "gpuwatch_thread: .zero 8",
    ".popsection",
);

impl Thread {
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn current() -> &'static Self {
        let word: *mut Option<&'static Self>;
        // SAFETY: this is the ABI's sequence for the address of a static thread-local. The word
        // starts as zero, which is `None`, and only this thread uses it.
        unsafe {
            std::arch::asm!(
                "mov {word}, qword ptr fs:[0]",
                "add {word}, qword ptr [rip + gpuwatch_thread@GOTTPOFF]",
                word = out(reg) word,
                options(nostack, pure, readonly),
            );
            word.read().unwrap_or_else(|| {
                word.write(Some(Self::find()));
                Self::find()
            })
        }
    }

    /// There the loader's own way is already as quick.
    #[cfg(not(target_arch = "x86_64"))]
    #[inline(always)]
    pub fn current() -> &'static Self {
        Self::find()
    }

    #[cfg_attr(target_arch = "x86_64", cold, inline(never))]
    fn find() -> &'static Self {
        // SAFETY: the value is never dropped, and it is not `Sync`, so the reference cannot reach
        // another thread and outlive this one.
        THREAD.with(|thread| unsafe { &*std::ptr::from_ref(thread) })
    }

    #[inline]
    pub fn label(&self) -> Label {
        self.known_label().unwrap_or_else(|| self.fresh_label())
    }

    #[inline(always)]
    pub fn known_label(&self) -> Option<Label> {
        let label = self.label.get();
        if label.tid == 0 { None } else { Some(label) }
    }

    /// Zero until it has been asked for.
    #[inline(always)]
    pub fn known_tid(&self) -> u32 {
        self.label.get().tid
    }

    /// Asks the kernel again: threads can rename themselves.
    #[cold]
    pub fn fresh_label(&self) -> Label {
        self.relabel(self.label.get().autograd)
    }

    pub fn relabel(&self, autograd: bool) -> Label {
        self.label.set(Label::of_this_thread(autograd));
        self.label.get()
    }

    /// The thread that forked is a new thread in a new process.
    pub fn after_fork_in_child(&self) {
        self.label.set(Label::UNKNOWN);
        self.contexts.forget();
    }
}
