//! Link options for a library that is loaded into every process.

use std::path::PathBuf;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The soname is how one copy of the library recognises another.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libgpuwatch.so");
    // Its exit handlers and threads must never outlive its code.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");

    // Rust asks for libgcc_s. Loading it everywhere would slow every process's start, and would
    // force the system's copy on programs that bring their own. This stand-in, found first,
    // links the same unwinder statically and privately.
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("libgcc_s.so"), "INPUT(-lgcc_eh)\n").expect("OUT_DIR is writable");
    println!("cargo::rustc-link-search=native={}", out.display());
}
