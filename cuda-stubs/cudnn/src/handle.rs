//! Handles. Each holds a little GPU memory and a stream, on which operations are launched.

use crate::descriptors::{Descriptor, with_descriptors};
use crate::{ALLOCATION_FAILED, EXECUTION_FAILED};
use sim_core::ffi::{Out, Status};
use sim_core::runtime_calls;

const HANDLE_BYTES: u64 = 2 * sim_core::MIB;

/// A handle is kept as a descriptor of this type, which is none of cuDNN's, with two attributes.
const HANDLE: i32 = -1;
const MEMORY: i32 = 0;
const STREAM: i32 = 1;

fn attribute(handle: u64, which: i32) -> Status<u64> {
    with_descriptors(|all| Ok(all.get(handle)?.first(which).unwrap_or(0)))
}

pub fn launch(handle: u64) -> Status {
    const KERNEL: u64 = 2;
    runtime_calls::launch(KERNEL, attribute(handle, STREAM)?, EXECUTION_FAILED)
}

api! {
    fn cudnnCreate(out: Out<u64>) {
        let memory = runtime_calls::allocate(HANDLE_BYTES, ALLOCATION_FAILED)?;
        let mut handle = Descriptor::new(HANDLE);
        handle.set(MEMORY, vec![memory]);
        with_descriptors(|all| out.set(all.insert(handle)))
    }

    fn cudnnDestroy(handle: u64) {
        runtime_calls::free(attribute(handle, MEMORY)?, EXECUTION_FAILED)?;
        with_descriptors(|all| all.remove(handle))
    }

    fn cudnnSetStream(handle: u64, stream: u64) {
        with_descriptors(|all| all.get_mut(handle).map(|handle| handle.set(STREAM, vec![stream])))
    }

    fn cudnnGetStream(handle: u64, out: Out<u64>) {
        out.set(attribute(handle, STREAM)?)
    }
}
