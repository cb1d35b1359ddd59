//! What one thread knows of contexts without a lock.

use std::cell::Cell;

use gpuwatch_trace::Ordinal;

use super::Context;
use crate::ledger::ContextId;
use crate::sources::cuda::{self, Handle};

/// Only the top of a deeper stack of contexts is remembered.
const DEPTH: usize = 8;

/// A lookup in the recorder's table, and its answer.
#[derive(Clone, Copy, Default)]
struct Lookup {
    epoch: u32,
    handle: Handle,
    id: Option<ContextId>,
    gpu: Ordinal,
    primary: bool,
}

/// It starts as zeros.
#[repr(C)]
pub struct ContextStack {
    latest: Cell<Lookup>,
    /// The thread's stack of contexts as the hooks saw it, top first. It stands in for a driver
    /// that cannot be asked.
    stack: Cell<[Handle; DEPTH]>,
}

impl ContextStack {
    #[cold]
    pub fn top(&self) -> Handle {
        self.stack.get()[0]
    }

    #[inline(always)]
    pub fn current(&self) -> Handle {
        cuda::current_context().unwrap_or_else(|| self.top())
    }

    pub fn push(&self, handle: Handle) {
        let mut stack = self.stack.get();
        stack.rotate_right(1);
        stack[0] = handle;
        self.stack.set(stack);
    }

    pub fn pop(&self) {
        let mut stack = self.stack.get();
        stack[0] = 0;
        stack.rotate_left(1);
        self.stack.set(stack);
    }

    pub fn pop_if_current(&self, handle: Handle) {
        if self.top() == handle {
            self.pop();
        }
    }

    /// Setting replaces the top, and setting null pops it.
    pub fn set(&self, handle: Handle) {
        self.pop();
        if handle != 0 {
            self.push(handle);
        }
    }

    #[inline]
    pub(super) fn cached(&self, epoch: u32, handle: Handle) -> Option<Context> {
        let latest @ Lookup { gpu, primary, .. } = self.latest.get();
        let id = latest.id?;
        ((latest.epoch, latest.handle) == (epoch, handle)).then_some(Context { id, gpu, primary })
    }

    pub(super) fn cache(&self, epoch: u32, handle: Handle, Context { id, gpu, primary }: Context) {
        self.latest.set(Lookup {
            epoch,
            handle,
            id: Some(id),
            gpu,
            primary,
        });
    }

    pub fn forget(&self) {
        self.stack.set([0; DEPTH]);
        self.latest.take();
    }
}
