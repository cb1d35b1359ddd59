//! Call sites: reads a thread's Python and native stacks, and gives each distinct one an id.

pub mod installed;
mod label;
pub mod native;
mod place;
pub mod python;
mod sites;
pub mod symbols;

use gpuwatch_trace::Frame;

use crate::elf::{Scope, Symbol};
use crate::hash::mix;

pub use label::Label;
pub use place::Place;
pub use sites::{Rarity, Sites, allowance};

/// A stack that has been read in full. Frames are innermost first, and have no ids yet.
#[derive(Default)]
pub struct Stack {
    pub python: python::Frames,
    pub native: Vec<Frame>,
    pub thread: Option<String>,
    pub main: bool,
    pub grad: Option<bool>,
    pub autograd: bool,
    pub capturing: bool,
}

static GRAD_MODE: Symbol = Symbol::new(c"_ZN3c108GradMode10is_enabledEv", Scope::Optional);

/// Python and PyTorch can be loaded after the first CUDA call.
pub fn look_for_new_libraries() {
    GRAD_MODE.look_again();
    python::look_again();
}

/// Whether PyTorch records gradients on this thread.
#[inline]
fn grad_mode() -> Option<bool> {
    // SAFETY: the mangled name says that it takes nothing; it returns a thread-local flag.
    unsafe {
        GRAD_MODE
            .function::<unsafe extern "C" fn() -> bool>()
            .map(|is_enabled| is_enabled())
    }
}

/// Whether a thread that is making a tensor is one of autograd's, which have no name before
/// PyTorch 2.3. In a Python program, they do so with no Python running and with gradients off.
pub fn is_unnamed_autograd(label: &Label) -> bool {
    !label.main
        && !label.autograd
        && python::fingerprint().is_none()
        && grad_mode() != Some(true)
        && python::describe().is_some_and(|python| python.stacks)
}

#[inline(always)]
fn with_thread(python: Option<u64>, label: &Label) -> u64 {
    let grad = grad_mode().map_or(2, u64::from);
    mix(python.unwrap_or(0), label.key.wrapping_add(grad))
}

/// Tells this thread's stack from any other whose code is alive at the same time.
#[inline(always)]
pub fn address_hash(label: &Label) -> u64 {
    with_thread(python::address_hash(), label)
}

/// Tells this thread's stack from any other without decoding it, and says if it runs Python.
#[inline]
pub fn fingerprint(label: &Label, native: &[usize]) -> (u64, bool) {
    let python = python::fingerprint();
    let mut key = with_thread(python, label);
    if !native.is_empty() {
        key = native
            .iter()
            .fold(mix(key, crate::elf::unloads()), |key, &address| {
                mix(key, address as u64)
            });
    }
    (key, python.is_some())
}

impl Stack {
    /// Decodes this thread's stack.
    pub fn here(label: &Label, native: &[usize]) -> Self {
        Self {
            python: python::frames(label.main),
            native: native::locate(native),
            thread: label.name(),
            main: label.main,
            grad: grad_mode(),
            autograd: label.autograd,
            capturing: label.capturing,
        }
    }
}
