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

impl Thread {
    #[inline(always)]
    pub fn current() -> &'static Self {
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
