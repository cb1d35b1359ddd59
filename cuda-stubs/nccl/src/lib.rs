//! A simulated `libnccl.so.2`. It makes the driver calls that NCCL makes, on the same threads and
//! as lazily, through the simulated runtime, which must be loaded too.
//!
//! Ranks talk over local sockets, so simulated nodes must share one real machine. Payloads of up
//! to 1 MiB really move. Unlike a real one, a collective is finished when its call returns, so
//! a rank that hangs stands in that call. It fails 30 s after a peer has died.
//!
//! A communicator has a proxy thread and a socket thread. It connects for its first ring, tree and
//! multicast collective, and for each peer that it sends to. Each connection takes 12 MiB a channel,
//! and imports its neighbours' buffers. A refusal is NCCL's own error, and so are two ranks on one
//! GPU. `settings` has the variables that it reads.

#![allow(non_snake_case)]

/// Exports functions whose bodies give a `Status`. Names joined by `|` share a body.
macro_rules! api {
    ($($(#[$meta:meta])* fn $($name:ident)|+ ($($arg:tt)*) $body:block)*) => {
        $(api!(@each [$($name)+] ($($arg)*) $body);)*
    };
    (@each [$($name:ident)+] $args:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name $args -> i32 {
            let call = || $body;
            // The result is used after the call, so that this frame stays on the stack.
            std::hint::black_box(sim_core::ffi::finish(stringify!($name), call()))
        }
    )+};
}

mod buffers;
mod collectives;
mod communicator;
mod connections;
mod cuda;
mod errors;
mod groups;
mod lifetime;
mod operations;
mod peers;
mod proxy;
mod reductions;
mod settings;

use sim_core::ffi::Out;
use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

api! {
    fn ncclGetVersion(out: Out<i32>) {
        out.set(23203)
    }
}

// The rest of what PyTorch imports: resizing, suspending, and operations started by a kernel.
sim_core::not_simulated! { errors::INVALID_USAGE =>
    ncclCommGetUniqueId ncclCommGrow ncclCommMemStats ncclCommResume ncclCommRevoke ncclCommShrink
    ncclCommSuspend ncclDevCommCreate ncclDevCommDestroy ncclGetLsaMultimemDevicePointer
    ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo ncclGetPeerDevicePointer ncclGroupSimulateEnd
    ncclPutSignal ncclSetEncryption ncclSignal ncclWaitSignal ncclWinGetUserPtr
    ncclCommWindowRegister ncclCommWindowDeregister
}
