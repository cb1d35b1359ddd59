//! Exports that leave no frame of their own behind.

/// Exports `$name` as a function that calls `$route(first argument, second argument)`
/// and then jumps to the address that it returns, with every integer argument, the
/// stack and the return address as they were. So the target sees the program as its caller, and
/// a variadic function gets all its arguments. With `pass_caller`, the target gets the return
/// address as its third argument. A `private` one is not exported.
macro_rules! trampoline {
    ($name:ident => $route:path, pass_caller: $pass_caller:literal) => {
        trampoline!(#[cfg_attr(not(test), unsafe(no_mangle))] $name => $route, $pass_caller);
    };
    (private $name:ident => $route:path) => {
        trampoline!($name => $route, false);
    };
    ($(#[$export:meta])? $name:ident => $route:path, $pass_caller:literal) => {
        #[cfg(target_arch = "x86_64")]
        #[unsafe(naked)]
        $(#[$export])?
        unsafe extern "C" fn $name() {
            // Seven pushes leave the stack aligned for the call.
            std::arch::naked_asm!(
                ".cfi_startproc",
                "push rdi; push rsi; push rdx; push rcx; push r8; push r9; push rax",
                ".cfi_adjust_cfa_offset 56",
                "call {route}",
                "mov r11, rax",
                "pop rax; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
                ".cfi_adjust_cfa_offset -56",
                ".if {pass_caller}",
                "mov rdx, [rsp]",
                ".endif",
                "jmp r11",
                ".cfi_endproc",
                route = sym $route,
                pass_caller = const $pass_caller as u8,
            )
        }

        #[cfg(target_arch = "aarch64")]
        #[unsafe(naked)]
        $(#[$export])?
        unsafe extern "C" fn $name() {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "stp x29, x30, [sp, #-96]!",
                ".cfi_def_cfa_offset 96",
                ".cfi_offset x29, -96",
                ".cfi_offset x30, -88",
                "mov x29, sp",
                "stp x0, x1, [sp, #16]",
                "stp x2, x3, [sp, #32]",
                "stp x4, x5, [sp, #48]",
                "stp x6, x7, [sp, #64]",
                "str x8, [sp, #80]",
                "bl {route}",
                "ldr x8, [sp, #80]",
                "mov x16, x0",
                "ldp x0, x1, [sp, #16]",
                "ldp x2, x3, [sp, #32]",
                "ldp x4, x5, [sp, #48]",
                "ldp x6, x7, [sp, #64]",
                "ldp x29, x30, [sp], #96",
                ".cfi_def_cfa_offset 0",
                ".cfi_restore x29",
                ".cfi_restore x30",
                ".if {pass_caller}",
                "mov x2, x30",
                ".endif",
                "br x16",
                ".cfi_endproc",
                route = sym $route,
                pass_caller = const $pass_caller as u8,
            )
        }
    };
}

pub(crate) use trampoline;
