//! A simulated `libcuda.so.1`: real accounting and refusals, with no kernels.
//!
//! It declares the CUDA ABI for itself, so that a wrong signature in the recorder cannot agree
//! with itself here. Handles and device pointers are plain integers.
//!
//! - Programs find it by linking, `dlsym` or `cuGetProcAddress`, with its versions and statuses.
//! - Memory is address space, shared by a machine's processes and given back when one dies. A freed
//!   address is reused at once. An import gets addresses, not contents.
//! - Contexts are primary, created or green.
//! - Pools take memory in steps of 32 MiB, and give it back at a trim or a synchronisation. Pool and
//!   virtual memory on the host counts as pinned.
//! - `CUDA_VISIBLE_DEVICES` is read once, and calls fail in a child forked after `cuInit`.
//! - Modules and libraries load. Streams capture graphs, and a graph's launch runs nothing.

#![allow(non_snake_case)]

/// Exports functions that need an initialised driver, which the body gets as `|driver|`.
/// Names joined by `|` share a body, and still have addresses of their own.
macro_rules! api {
    ($($(#[$meta:meta])* fn $($name:ident)|+ ($($arg:tt)*) |$driver:pat_param| $body:block)*) => {
        $(api!(@each [$($name)+] ($($arg)*) $driver $body);)*
    };
    (@each [$($name:ident)+] $args:tt $driver:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name $args -> i32 {
            sim_core::ffi::finish(stringify!($name), crate::init::enter(stringify!($name), |$driver| $body))
        }
    )+};
}

mod addresses;
mod arrays;
mod contexts;
mod devices;
mod errors;
mod graphs;
mod host;
mod init;
mod ipc;
mod lookup;
mod machine;
mod memory;
mod modules;
mod multicast;
mod pools;
mod sharing;
mod state;
mod streams;
mod virtual_memory;
mod visibility;
mod work;
