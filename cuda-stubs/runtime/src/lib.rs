//! A simulated `libcudart.so.13`, with what PyTorch imports. Preloaded, it serves its CUDA 12 builds too.
//!
//! NVIDIA's runtime needs the driver's private tables, so it cannot run on a simulated driver.
//! This one reaches the driver by the same road, and opens contexts at the same moments. The two
//! APIs number their errors alike, so the driver's are passed on as they are.

#![allow(non_snake_case)]

/// Exports functions whose failures become the thread's last error. Names joined by `|` share a body.
macro_rules! api {
    ($($(#[$meta:meta])* fn $($name:ident)|+ ($($arg:tt)*) $body:block)*) => {
        $(api!(@each [$($name)+] ($($arg)*) $body);)*
    };
    (@each [$($name:ident)+] $args:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name $args -> i32 {
            crate::errors::remember(stringify!($name), || $body)
        }
    )+};
}

mod devices;
mod driver;
mod errors;
mod graphs;
mod kernels;
mod memory;
mod small_kernels;
mod streams;
