//! Hooks on the C library: how a process forks, collects children, unloads libraries and ends.
//!
//! All but `fork` and `dlclose` can be called from a signal handler or a `vfork` child. So they
//! take no lock and allocate nothing, and their targets are found when the library is loaded.

use std::ffi::{c_char, c_int, c_void};

use gpuwatch_trace::ExitWay;
use libc::pid_t;

use super::{dlsym, guarded};
use crate::elf::{Scope, Symbol, trampoline};
use crate::recorder;
use crate::state::thread::Thread;
use crate::sys::{SavedErrno, fork_gate};

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Declares the C library's functions that are hooked.
macro_rules! targets {
    ($($symbol:ident = $name:literal,)*) => {
        $(static $symbol: Symbol = Symbol::new($name, Scope::Next);)*
        static TARGETS: &[&Symbol] = &[&dlsym::NEXT, $(&$symbol),*];
    };
}

targets! {
    FORK = c"fork", DLCLOSE = c"dlclose",
    WAIT = c"wait", WAITPID = c"waitpid", WAIT3 = c"wait3", WAIT4 = c"wait4", WAITID = c"waitid",
    EXIT = c"_exit", EXIT_C99 = c"_Exit", QUICK_EXIT = c"quick_exit",
    EXECVE = c"execve", EXECV = c"execv", EXECVP = c"execvp", EXECVPE = c"execvpe",
    EXECL = c"execl", EXECLP = c"execlp", EXECLE = c"execle", FEXECVE = c"fexecve",
}

pub fn install() {
    extern "C" fn before_fork() {
        let _errno = SavedErrno::new();
        fork_gate::before_fork();
    }
    extern "C" fn in_parent() {
        fork_gate::after_fork_in_parent();
    }
    extern "C" fn in_child() {
        fork_gate::after_fork_in_child();
        recorder::after_fork_in_child();
    }
    extern "C" fn exiting(status: c_int, _: *mut c_void) {
        ending(ExitWay::Exit, Some(status));
    }

    for target in TARGETS {
        target.address();
    }
    // Handlers that are registered this early run last at exit, after every destructor.
    // SAFETY: the handlers are plain functions of a library that is never unloaded.
    unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        on_exit(exiting, std::ptr::null_mut());
    }
}

#[inline(never)]
fn ending(way: ExitWay, status: Option<c_int>) {
    if let Some(recorder) = recorder::own() {
        let _errno = SavedErrno::new();
        recorder.end(way, status.map(|status| status & 0xff));
    }
}

extern "C" fn unsupported() -> c_int {
    // SAFETY: the C library returns the calling thread's own, always valid, `errno`.
    unsafe { *libc::__errno_location() = libc::ENOSYS };
    -1
}

/// Functions that do not return if they work, so the last line is written before them.
macro_rules! endings {
    ($($name:ident => $target:ident, $way:ident;)*) => {$(
        #[allow(non_snake_case)]
        mod $name {
            use super::*;

            extern "C" fn route(first: usize) -> usize {
                ending(ExitWay::$way, (ExitWay::$way != ExitWay::Exec).then_some(first as c_int));
                $target.address().unwrap_or(unsupported as *const () as usize)
            }

            trampoline!($name => route, pass_caller: false);
        }
    )*};
}

endings! {
    _exit => EXIT, Immediate;
    _Exit => EXIT_C99, Immediate;
    quick_exit => QUICK_EXIT, Immediate;
    execl => EXECL, Exec;
    execlp => EXECLP, Exec;
    execle => EXECLE, Exec;
}

/// Calls the function that a hook hides.
macro_rules! forward {
    ($target:ident($($argument:expr => $type:ty),*)) => {
        // SAFETY: the types are those of the hook, which has the C library's signature, and the
        // arguments are the program's own or point to the hook's locals.
        match unsafe { $target.function::<unsafe extern "C-unwind" fn($($type),*) -> c_int>() } {
            // SAFETY: as above.
            Some(real) => unsafe { real($($argument),*) },
            None => unsupported(),
        }
    };
}

/// The forms of `exec` that are not variadic can be called, so their failure is seen at once.
macro_rules! execs {
    ($($name:ident($($argument:ident: $type:ty),*) => $target:ident;)*) => {$(
        #[cfg_attr(not(test), unsafe(no_mangle))]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> c_int {
            ending(ExitWay::Exec, None);
            let result = forward!($target($($argument => $type),*));
            exec_failed();
            result
        }
    )*};
}

type Words = *const *const c_char;

execs! {
    execve(path: *const c_char, words: Words, environment: Words) => EXECVE;
    execv(path: *const c_char, words: Words) => EXECV;
    execvp(name: *const c_char, words: Words) => EXECVP;
    execvpe(name: *const c_char, words: Words, environment: Words) => EXECVPE;
    fexecve(file: c_int, words: Words, environment: Words) => FEXECVE;
}

#[inline(never)]
fn exec_failed() {
    if let Some(recorder) = recorder::own() {
        let _errno = SavedErrno::new();
        recorder.exec_failed();
    }
}

#[cfg_attr(not(test), unsafe(no_mangle))]
unsafe extern "C-unwind" fn fork() -> pid_t {
    // The driver forks helpers of its own from inside hooked calls.
    let recording = recorder::own().map(|recorder| (recorder, Thread::current()));
    let Some((recorder, thread)) = recording.filter(|(_, thread)| !thread.inside.replace(true))
    else {
        return forward!(FORK());
    };
    let site = guarded(|| recorder.before_fork(thread)).flatten();
    let child = forward!(FORK());
    if child != 0 {
        guarded(|| {
            recorder.forked(
                site,
                u32::try_from(child).map_err(|_| SavedErrno::new().value()),
            )
        });
    }
    thread.inside.set(false);
    child
}

#[cfg_attr(not(test), unsafe(no_mangle))]
unsafe extern "C-unwind" fn dlclose(library: *mut c_void) -> c_int {
    let result = forward!(DLCLOSE(library => *mut c_void));
    guarded(|| {
        if Symbol::forget_unloaded()
            && let Some(recorder) = recorder::own()
        {
            recorder.libraries_unloaded(Thread::current());
        }
    });
    result
}

/// Runs a `wait` call, with a place for the status even if the program has none.
#[inline(always)]
unsafe fn collect(status: *mut c_int, real: impl FnOnce(*mut c_int) -> pid_t) -> pid_t {
    let mut own = 0;
    let place = if status.is_null() {
        &raw mut own
    } else {
        status
    };
    let child = real(place);
    if child > 0 {
        // SAFETY: the kernel has just written the status there.
        let status = unsafe { *place };
        if libc::WIFEXITED(status) {
            collected(child, Ok(libc::WEXITSTATUS(status)));
        } else if libc::WIFSIGNALED(status) {
            collected(child, Err(libc::WTERMSIG(status)));
        }
    }
    child
}

#[inline(never)]
fn collected(child: pid_t, end: Result<c_int, c_int>) {
    if let Some(recorder) = recorder::own() {
        recorder.life.children.push(child as u32, end);
    }
}

/// The forms of `wait` that give a status.
macro_rules! waits {
    ($($name:ident($($argument:ident: $type:ty),*) => $target:ident, $status:ident;)*) => {$(
        #[cfg_attr(not(test), unsafe(no_mangle))]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> pid_t {
            let real = |$status| forward!($target($($argument => $type),*));
            // SAFETY: the pointer is the program's own.
            unsafe { collect($status, real) }
        }
    )*};
}

waits! {
    wait(status: *mut c_int) => WAIT, status;
    waitpid(pid: pid_t, status: *mut c_int, options: c_int) => WAITPID, status;
    wait3(status: *mut c_int, options: c_int, usage: *mut c_void) => WAIT3, status;
    wait4(pid: pid_t, status: *mut c_int, options: c_int, usage: *mut c_void) => WAIT4, status;
}

#[cfg_attr(not(test), unsafe(no_mangle))]
unsafe extern "C-unwind" fn waitid(
    sort: c_int,
    id: u32,
    info: *mut libc::siginfo_t,
    options: c_int,
) -> c_int {
    let result =
        forward!(WAITID(sort => c_int, id => u32, info => *mut libc::siginfo_t, options => c_int));
    if result == 0 && !info.is_null() && options & libc::WNOWAIT == 0 {
        // SAFETY: the kernel has just filled in these fields, with zeros if no child had ended.
        let (code, child, status) =
            unsafe { ((*info).si_code, (*info).si_pid(), (*info).si_status()) };
        match code {
            libc::CLD_EXITED => collected(child, Ok(status)),
            libc::CLD_KILLED | libc::CLD_DUMPED => collected(child, Err(status)),
            _ => {}
        }
    }
    result
}
