//! The count of launches on each GPU.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use gpuwatch_trace::Ordinal;

use super::{Call, Context, Recorder};
use crate::system::thread::Thread;

impl Recorder {
    pub(super) fn launches(&self, gpu: Ordinal) -> u64 {
        self.launches
            .get(gpu as usize)
            .map_or(0, |count| count.load(Relaxed))
    }

    #[inline(always)]
    fn count_launch(&self, context: Context) {
        if let Some(count) = self.launches.get(context.gpu as usize) {
            count.fetch_add(1, Relaxed);
        }
    }

    /// Counts a launch if the thread's context is the one that it last used, and says whether it
    /// did. It cannot allocate or panic, and so needs no guard around it.
    #[inline(always)]
    pub fn launched_as_before(&self, thread: &Thread) -> bool {
        let handle = thread.keeping_errno(|| thread.contexts.current());
        let epoch = self.context_epoch.load(Acquire);
        let context = thread.contexts.cached(epoch, handle);
        context.map(|context| self.count_launch(context)).is_some()
    }
}

impl Call {
    pub fn launched(&self) {
        if let Some(context) = self.current_context() {
            self.recorder.count_launch(context);
        }
    }
}
