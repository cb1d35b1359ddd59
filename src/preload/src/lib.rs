//! `libgpuwatch.so`: records what a process does with GPU memory, and changes nothing about it.
//!
//! The `hooks` stand between the program and the driver. They hand facts to the `recorder`, which
//! counts them in the `ledger` by call site (`stack`) and passes lines to the `journal`. Nothing
//! here judges or advises.
//!
//! Until the first CUDA call the library has no file, thread, heap or output.

// Unit tests are an executable, which must not export the hooks; much is unreachable there.
#![cfg_attr(test, allow(dead_code))]

#[cfg(not(all(
    target_os = "linux",
    target_env = "gnu",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
compile_error!("the recorder needs Linux with glibc on x86-64 or aarch64");

mod census;
mod config;
mod elf;
mod exceptions;
mod hash;
mod hooks;
mod journal;
mod ledger;
mod recorder;
mod sources;
mod stack;
mod state;
mod sys;
mod workers;

#[cfg(not(test))]
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

/// Runs in every process, so it does only what cannot be done later.
extern "C" fn on_load() {
    elf::rebind();
    let _errno = sys::SavedErrno::new();
    config::remember_start();
    sys::stderr::remember();
    hooks::process::install();
}
