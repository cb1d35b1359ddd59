//! The hooks. Each forwards its call unchanged, and tells the recorder what came of it.
//!
//! A driver hook is one line of `table`. Its handler runs before the real call, and returns the
//! closure that runs after it. Both run with panics contained and `errno` saved.

mod arrays;
mod captures;
mod contexts;
mod dlsym;
mod frequent;
mod lookup;
mod memory;
mod pools;
pub mod process;
mod shapes;
mod table;
mod torch;
mod virtual_memory;

use std::ffi::{CStr, c_void};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::config;
use crate::elf::Symbol;
use crate::exceptions;
use crate::recorder::{self, Call, Recorder, contain};
use crate::sources::cuda::{self, Status};
use crate::state::thread::Thread;
use crate::sys::SavedErrno;
use crate::workers;

/// How many different functions of one name can be wrapped at once: the driver's, and that of
/// another interposer.
const WRAPPERS: usize = 2;

#[derive(Clone, Copy)]
pub struct Hook {
    name: &'static str,
    wrappers: [*mut c_void; WRAPPERS],
    state: &'static State,
}

/// The part of a hook that changes. It holds no pointer, so loading the library leaves it alone.
struct State {
    /// What the export calls.
    next: Symbol,
    /// What each wrapper calls: whatever a lookup by the program found.
    found: [Symbol; WRAPPERS],
    /// The program was given a function for this call that is not wrapped.
    missed: AtomicBool,
}

/// Whether any hook was missed. The writer asks at every tick, and need not visit them all.
static ANY_MISSED: AtomicBool = AtomicBool::new(false);

impl Hook {
    fn note_missed(self) {
        self.state.missed.store(true, Relaxed);
        ANY_MISSED.store(true, Relaxed);
    }

    pub fn name(&self) -> &'static CStr {
        self.state.next.name()
    }

    /// What to hand the program in place of `function`.
    pub fn wrap(self, function: *mut c_void) -> *mut c_void {
        if config::is_off() {
            return function;
        }
        let slot = self
            .state
            .found
            .iter()
            .position(|slot| slot.claim(function.addr()));
        if slot.is_none() {
            self.note_missed();
        }
        slot.map_or(function, |slot| self.wrappers[slot])
    }
}

fn all() -> impl Iterator<Item = Hook> {
    table::HOOKS.iter().map(|hook| hook())
}

/// The hook of exactly this name.
pub fn named(name: &CStr) -> Option<Hook> {
    let [b'c', b'u', b'A'..=b'Z', ..] = name.to_bytes() else {
        return None;
    };
    all().find(|hook| hook.name.as_bytes() == name.to_bytes())
}

/// The recorder, made now if this is the first CUDA call.
#[inline(always)]
fn start_recorder() -> Option<&'static Recorder> {
    fn missed() -> Vec<&'static str> {
        if !ANY_MISSED.load(Relaxed) {
            return Vec::new();
        }
        let missed = all().filter(|hook| hook.state.missed.load(Relaxed));
        missed.map(|hook| hook.name).collect()
    }
    recorder::start(|recorder, first_line| workers::start(recorder, first_line, missed))
        .inspect(|_| exceptions::watch())
}

/// A real call that has returned.
pub struct Outcome {
    thread: &'static Thread,
    name: &'static str,
    status: Status,
}

impl Outcome {
    #[inline(always)]
    fn tell(self, recorder: Option<&'static Recorder>, handle: impl FnOnce(&Call)) {
        if let Some(recorder) = recorder {
            handle(&Call {
                recorder,
                thread: self.thread,
                name: self.name,
                status: self.status,
            });
        }
    }
}

/// What a line of the table gives: the closure to run after the real call, or a `Frequent`.
trait Handler: Sized {
    /// Makes the handler, and runs it around the real call.
    ///
    /// This frame holds nothing to drop, so that a cancelled thread can unwind through it without
    /// any help from this library's private unwinder.
    fn around(
        thread: &'static Thread,
        name: &'static str,
        before: impl FnOnce() -> Self,
        real: impl FnOnce() -> Status,
    ) -> Status;
}

impl<After: FnOnce(Outcome)> Handler for After {
    #[inline(never)]
    fn around(
        thread: &'static Thread,
        name: &'static str,
        before: impl FnOnce() -> Self,
        real: impl FnOnce() -> Status,
    ) -> Status {
        let after = ManuallyDrop::new(guarded(before));
        let status = real();
        if let Some(after) = ManuallyDrop::into_inner(after) {
            guarded(|| {
                after(Outcome {
                    thread,
                    name,
                    status,
                })
            });
        }
        status
    }
}

#[inline(always)]
fn intercept<H: Handler>(
    name: &'static str,
    before: impl FnOnce() -> H,
    real: impl FnOnce() -> Status,
) -> Status {
    let thread = Thread::current();
    if thread.inside.replace(true) {
        return real();
    }
    let status = H::around(thread, name, before, real);
    thread.inside.set(false);
    status
}

/// Runs the recorder's code on a job's thread.
#[inline(never)]
fn guarded<T>(work: impl FnOnce() -> T) -> Option<T> {
    let _errno = SavedErrno::new();
    contain(work)
}

/// For a call that shows that the process uses CUDA: it starts the recorder.
#[inline(always)]
fn on_use(handle: impl FnOnce(&Call)) -> impl FnOnce(Outcome) {
    |outcome: Outcome| outcome.tell(start_recorder(), handle)
}

/// The same, for a call of which only the success matters. A failure is noted.
#[inline(always)]
fn on_success(handle: impl FnOnce(&Call)) -> impl FnOnce(Outcome) {
    on_use(|call| {
        if call.succeeded() {
            handle(call);
        }
    })
}

/// For a call that gives something back. It never starts the recorder: a forked child that only
/// runs its parent's destructors does not use CUDA.
#[inline(always)]
fn on_release(handle: impl FnOnce(&Call)) -> impl FnOnce(Outcome) {
    |outcome: Outcome| outcome.tell(recorder::current(), handle)
}

/// A pointer argument of the program's. It is read only once the driver has shown it to be good,
/// by succeeding or by getting as far as a refusal.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Pointer<T>(*mut T);

impl<T: Copy> Pointer<T> {
    /// What the driver wrote there.
    #[inline(always)]
    fn result(self, status: Status) -> Option<T> {
        // SAFETY: the driver has just written a `T` through the pointer.
        (status == cuda::SUCCESS && !self.0.is_null()).then(|| unsafe { self.0.read_unaligned() })
    }

    /// What the program passed there.
    fn input(self, status: Status) -> Option<T> {
        let was_read = matches!(status, cuda::SUCCESS | cuda::OUT_OF_MEMORY);
        // SAFETY: the driver has just read a `T` through the pointer.
        (was_read && !self.0.is_null()).then(|| unsafe { self.0.read_unaligned() })
    }
}

/// Makes each line's export, its wrappers for lookups and its entry in `HOOKS`.
macro_rules! hooks {
    ($($name:ident($($argument:ident: $type:ty),*) => $handler:expr;)*) => {
        /// One pointer for each hook: every pointer here is relocated in every process that starts.
        pub static HOOKS: &[fn() -> Hook] = &[$($name::hook),*];

        $(
            #[allow(non_snake_case, clippy::too_many_arguments)]
            mod $name {
                use super::*;

                const NAME: &str = concat!(stringify!($name), "\0");

                type Real = unsafe extern "C-unwind" fn($($type),*) -> Status;

                pub fn hook() -> Hook {
                    Hook {
                        name: stringify!($name),
                        wrappers: [wrapper as *mut c_void, second_wrapper as *mut c_void],
                        state: &STATE,
                    }
                }

                static STATE: State = State {
                    next: Symbol::named(NAME, Scope::Next),
                    found: [const { Symbol::named(NAME, Scope::Next) }; WRAPPERS],
                    missed: AtomicBool::new(false),
                };

                #[inline(always)]
                unsafe fn forward($($argument: $type,)* target: &'static Symbol) -> Status {
                    // SAFETY: the table gives the signature of the function of this name.
                    let real = unsafe { target.function::<Real>() };
                    // A weak reference binds to the export even where there is no driver.
                    let Some(real) = real else { return cuda::NO_DEVICE };
                    // SAFETY: these are the program's own arguments.
                    intercept(stringify!($name), || $handler, || unsafe { real($($argument),*) })
                }

                #[cfg_attr(not(test), unsafe(no_mangle))]
                unsafe extern "C-unwind" fn $name($($argument: $type),*) -> Status {
                    // SAFETY: these are the program's own arguments.
                    unsafe { forward($($argument,)* &STATE.next) }
                }

                unsafe extern "C-unwind" fn wrapper($($argument: $type),*) -> Status {
                    // SAFETY: these are the program's own arguments.
                    unsafe { forward($($argument,)* &STATE.found[0]) }
                }

                unsafe extern "C-unwind" fn second_wrapper($($argument: $type),*) -> Status {
                    // SAFETY: these are the program's own arguments.
                    unsafe { forward($($argument,)* &STATE.found[1]) }
                }
            }
        )*
    };
}

use hooks;
