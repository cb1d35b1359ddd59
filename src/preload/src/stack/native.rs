//! The native stack, from the unwind tables that C++ exceptions use.

use std::ffi::{c_int, c_void};

use gpuwatch_trace::Frame;

use crate::elf::objects;
use crate::sys::fork_gate;

const MOST_FRAMES: usize = 48;
/// Enough to reach the operator that Python called, through all of PyTorch's dispatch.
pub const TO_THE_OPERATOR: usize = 160;

unsafe extern "C" {
    fn _Unwind_Backtrace(
        each: extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        state: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
}

/// An address inside each call on this thread's stack, innermost first, without our own.
pub fn unwind() -> Vec<usize> {
    unwind_up_to(MOST_FRAMES)
}

pub fn unwind_up_to(most: usize) -> Vec<usize> {
    struct Walk {
        most: usize,
        ours: std::ops::Range<usize>,
        addresses: Vec<usize>,
    }

    extern "C" fn each(context: *mut c_void, walk: *mut c_void) -> c_int {
        const END_OF_STACK: c_int = 5;
        // SAFETY: the unwinder passes its own context, and the state given below.
        let (address, walk) = unsafe { (_Unwind_GetIP(context), &mut *walk.cast::<Walk>()) };
        if address != 0 && !walk.ours.contains(&address) {
            // A return address can belong to the next line, or even the next function.
            walk.addresses.push(address - 1);
        }
        if address == 0 || walk.addresses.len() == walk.most {
            END_OF_STACK
        } else {
            0
        }
    }

    let mut walk = Walk {
        ours: objects::our_range(),
        most,
        addresses: Vec::with_capacity(most),
    };
    // The unwinder takes the dynamic loader's lock.
    if let Some(_pass) = fork_gate::enter() {
        // SAFETY: the callback's state is `walk`, which outlives the call.
        unsafe { _Unwind_Backtrace(each, (&raw mut walk).cast()) };
    }
    walk.addresses
}

/// Each address's object, and its offset there. The executable's path is left empty: like the
/// symbols, it takes the file system, so [`super::symbols`] fills it in.
pub fn locate(addresses: &[usize]) -> Vec<Frame> {
    let mut frames = vec![Frame::default(); addresses.len()];
    if !addresses.is_empty() {
        objects::find(|object| {
            for (frame, &address) in frames
                .iter_mut()
                .zip(addresses)
                .filter(|(_, address)| object.contains(**address))
            {
                frame.library = Some(object.path.to_string_lossy().into_owned());
                frame.offset = Some(address.wrapping_sub(object.base) as u64);
            }
            None::<()>
        });
    }
    // Generated code is in no object.
    frames.retain(|frame| frame.library.is_some());
    frames
}
