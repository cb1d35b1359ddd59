//! What the recorder keeps for each of the job's threads.

use std::arch::{asm, global_asm};
use std::cell::Cell;

use super::contexts::ContextStack;
use super::making::Making;
use crate::stack::Label;
use crate::sys::Errno;

/// Starts as zeros and has no destructor, so hooks work in other thread destructors and in exit
/// handlers. What the most frequent hooks use comes first.
#[repr(C)]
pub struct Thread {
    pub making: Cell<Making>,
    /// The thread is in a hook, or is the recorder's own. Nested calls pass through: they come
    /// from another interposer or from the driver, and would count twice.
    pub inside: Cell<bool>,
    /// It is the thread that writes the trace, and so cannot wait for that.
    pub is_writer: Cell<bool>,
    /// Known once it has made a launch.
    pub errno: Cell<Option<Errno>>,
    label: Cell<Label>,
    pub contexts: ContextStack,
}

// SAFETY: this is evaluated by the compiler, which rejects it if zeros are not a `Thread`.
const _: Thread = unsafe { std::mem::zeroed() };

// It lies at an offset that is fixed as the library is loaded. Rust's own thread-locals cost a
// shared library a call into the loader at each use.
global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".balign {alignment}",
    ".globl gpuwatch_thread",
    ".hidden gpuwatch_thread",
    "gpuwatch_thread: .zero {size}",
    ".popsection",
    alignment = const align_of::<Thread>(),
    size = const size_of::<Thread>(),
);

impl Thread {
    #[inline(always)]
    pub fn current() -> &'static Self {
        let thread: *const Self;
        // SAFETY: these are the ABIs' sequences for the address of a static thread-local. A
        // `Thread` is not `Sync`, so the reference cannot reach another thread and outlive this one.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!(
                "mov {thread}, qword ptr fs:[0]",
                "add {thread}, qword ptr [rip + gpuwatch_thread@GOTTPOFF]",
                thread = out(reg) thread,
                options(nostack, pure, readonly),
            );
            #[cfg(target_arch = "aarch64")]
            asm!(
                "mrs {thread}, tpidr_el0",
                "adrp {offset}, :gottprel:gpuwatch_thread",
                "ldr {offset}, [{offset}, #:gottprel_lo12:gpuwatch_thread]",
                "add {thread}, {thread}, {offset}",
                thread = out(reg) thread,
                offset = out(reg) _,
                options(nostack, pure, readonly),
            );
            &*thread
        }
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
        self.label.take();
        self.contexts.forget();
    }
}
