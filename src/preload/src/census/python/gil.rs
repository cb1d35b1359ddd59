//! Takes and gives up the GIL.
//!
//! While Python shuts down, a thread that asks for the GIL is ended by `pthread_exit`. So no
//! function here, and none that calls one, may hold anything to drop or catch a panic.

use std::ffi::c_int;

use crate::stack::python;

/// The calling thread's `PyThreadState`, or 0.
pub fn this_thread() -> usize {
    // SAFETY: it reads a thread-local, and may be called without the GIL.
    unsafe { call!(c"PyGILState_GetThisThreadState"() -> usize).unwrap_or(0) }
}

pub fn is_held() -> bool {
    // SAFETY: each of these only reads a pointer, and may be called without the GIL.
    let attached = unsafe {
        call!(c"PyThreadState_GetUnchecked"() -> usize)
            .or_else(|| call!(c"_PyThreadState_UncheckedGet"() -> usize))
    };
    attached.is_some_and(|state| state != 0 && state == this_thread())
}

/// Runs `work` without the GIL, whether or not the thread has it.
pub fn without(work: impl FnOnce() + Copy) {
    // SAFETY: the state is saved only if it is attached, and is restored on the same thread.
    unsafe {
        let saved = is_held().then(|| call!(c"PyEval_SaveThread"() -> usize));
        work();
        if let Some(state) = saved.flatten() {
            call!(c"PyEval_RestoreThread"(state => usize) -> ());
        }
    }
}

/// Proof that the thread holds the GIL.
#[derive(Clone, Copy)]
pub struct Gil(());

impl Gil {
    /// # Safety
    /// The thread must hold the GIL, as it does in a function that Python calls.
    pub unsafe fn assume() -> Self {
        Self(())
    }
}

/// Runs `work` with the GIL, on a thread that Python does not know yet.
pub fn with(work: impl FnOnce(Gil) + Copy) {
    // SAFETY: the interpreter is running, and the state is released on the thread that made it.
    unsafe {
        if python::is_usable()
            && let Some(state) = call!(c"PyGILState_Ensure"() -> c_int)
        {
            work(Gil(()));
            call!(c"PyGILState_Release"(state => c_int) -> ());
        }
    }
}
