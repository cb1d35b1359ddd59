//! Handles. Each holds a little GPU memory and a stream, on which operations are launched.

use crate::descriptors::{Descriptor, with_descriptors};
use crate::{ALLOCATION_FAILED, EXECUTION_FAILED};
use sim_core::ffi::{Error, Out, Status, fetch};

const HANDLE_BYTES: u64 = 2 * sim_core::MIB;

/// A handle is kept as a descriptor of this type, which is none of cuDNN's, with two attributes.
const HANDLE: i32 = -1;
const MEMORY: i32 = 0;
const STREAM: i32 = 1;

#[repr(C)]
struct Dim3(u32, u32, u32);

unsafe extern "C" {
    safe fn cudaMalloc(out: Out<u64>, bytes: u64) -> i32;
    safe fn cudaFree(address: u64) -> i32;
    safe fn cudaGetLastError() -> i32;
    safe fn cudaLaunchKernel(
        function: u64,
        grid: Dim3,
        block: Dim3,
        parameters: u64,
        shared: u64,
        stream: u64,
    ) -> i32;
}

/// The real library has a runtime of its own, so the program's last error must not keep a failure.
fn check(code: i32, error: Error) -> Status {
    if code == 0 {
        return Ok(());
    }
    cudaGetLastError();
    Err(error)
}

fn attribute(handle: u64, which: i32) -> Status<u64> {
    with_descriptors(|all| Ok(all.get(handle)?.first(which).unwrap_or(0)))
}

pub fn launch(handle: u64) -> Status {
    const KERNEL: u64 = 2;
    let stream = attribute(handle, STREAM)?;
    check(
        cudaLaunchKernel(KERNEL, Dim3(1, 1, 1), Dim3(1, 1, 1), 0, 0, stream),
        EXECUTION_FAILED,
    )
}

api! {
    fn cudnnCreate(out: Out<u64>) {
        let memory = fetch(|out| check(cudaMalloc(out, HANDLE_BYTES), ALLOCATION_FAILED))?;
        let mut handle = Descriptor::new(HANDLE);
        handle.set(MEMORY, vec![memory]);
        with_descriptors(|all| out.set(all.insert(handle)))
    }

    fn cudnnDestroy(handle: u64) {
        check(cudaFree(attribute(handle, MEMORY)?), EXECUTION_FAILED)?;
        with_descriptors(|all| all.remove(handle))
    }

    fn cudnnSetStream(handle: u64, stream: u64) {
        with_descriptors(|all| all.get_mut(handle).map(|handle| handle.set(STREAM, vec![stream])))
    }

    fn cudnnGetStream(handle: u64, out: Out<u64>) {
        out.set(attribute(handle, STREAM)?)
    }
}
