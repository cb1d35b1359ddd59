//! Notes the shape and the type of each tensor that PyTorch is about to allocate, so that a refusal
//! can say what it was for. A mangled name spells its signature, so a PyTorch whose functions
//! differ is simply not hooked.
//!
//! Each hook fills the thread's `Making`, and jumps to the real function. It uses only registers
//! that carry no argument and that a callee may change.

use std::mem::offset_of;

use crate::elf::{Scope, Symbol, trampoline};
use crate::state::thread::Thread;

const _: () = assert!(offset_of!(Thread, making) == 0);

#[cfg(target_arch = "x86_64")]
macro_rules! note_and_jump {
    ([$sizes:literal, $rank:literal, $dtype:literal], $aarch64:tt) => {
        std::arch::naked_asm!(
            ".cfi_startproc",
            "mov r11, qword ptr [rip + gpuwatch_thread@GOTTPOFF]",
            "mov rax, [rsp]",
            "mov fs:[r11], rax",
            concat!("mov fs:[r11 + 8], ", $sizes),
            concat!("mov fs:[r11 + 16], ", $rank),
            concat!("mov rax, ", $dtype),
            "mov fs:[r11 + 24], al",
            "mov rax, [rip + {next} + {address}]",
            "test rax, rax",
            "jz {first_call}",
            "jmp rax",
            ".cfi_endproc",
            next = sym NEXT,
            address = const Symbol::ADDRESS,
            first_call = sym first_call,
        )
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! note_and_jump {
    ($x86_64:tt, [$sizes:literal, $rank:literal, $dtype:literal]) => {
        std::arch::naked_asm!(
            ".cfi_startproc",
            "mrs x16, tpidr_el0",
            "adrp x17, :gottprel:gpuwatch_thread",
            "ldr x17, [x17, #:gottprel_lo12:gpuwatch_thread]",
            "add x16, x16, x17",
            concat!("stp x30, ", $sizes, ", [x16]"),
            concat!("mov x17, ", $dtype),
            concat!("stp ", $rank, ", x17, [x16, #16]"),
            "adrp x16, {next} + {address}",
            "ldr x16, [x16, #:lo12:{next} + {address}]",
            "cbz x16, 2f",
            "br x16",
            "2: b {first_call}",
            ".cfi_endproc",
            next = sym NEXT,
            address = const Symbol::ADDRESS,
            first_call = sym first_call,
        )
    };
}

/// Each function is given with where it has its sizes, their number and its `ScalarType`. On x86-64
/// the address of a returned tensor comes before the arguments.
macro_rules! makers {
    ($($name:ident { x86_64: $x86_64:tt, aarch64: $aarch64:tt })*) => {$(
        #[allow(non_snake_case)]
        mod $name {
            use super::*;

            static NEXT: Symbol = Symbol::named(concat!(stringify!($name), "\0"), Scope::Next);

            extern "C-unwind" fn route() -> usize {
                // Only a program that has the real one calls this.
                NEXT.address().unwrap_or(libc::abort as *const () as usize)
            }

            trampoline!(private first_call => route);

            #[unsafe(naked)]
            #[cfg_attr(not(test), unsafe(no_mangle))]
            unsafe extern "C" fn $name() {
                note_and_jump!($x86_64, $aarch64)
            }
        }
    )*};
}

makers! {
    _ZN2at6detail13empty_genericEN3c108ArrayRefIlEEPNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeESt8optionalINS1_12MemoryFormatEE
        { x86_64: ["rsi", "rdx", "r9"], aarch64: ["x0", "x1", "x4"] }
    _ZN2at6detail21empty_strided_genericEN3c108ArrayRefIlEES3_PNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeE
        { x86_64: ["rsi", "rdx", "[rsp + 16]"], aarch64: ["x0", "x1", "x6"] }
    _ZN2at6native12resize_cuda_ERKNS_6TensorEN3c108ArrayRefIlEESt8optionalINS4_12MemoryFormatEE
        { x86_64: ["rsi", "rdx", "255"], aarch64: ["x1", "x2", "255"] }
}
