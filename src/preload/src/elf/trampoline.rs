//! Exports that leave no frame of their own behind.

/// Exports `$name` as a function that calls `$route(first argument, second argument)`
/// and then jumps to the address that it returns, with every integer argument, the
/// stack and the return address as they were. So the target sees the program as its caller, and
/// a variadic function gets all its arguments. With `pass_caller`, the target gets the return
/// address as its third argument. With `saved`, the route gets one argument, a [`Saved`].
macro_rules! trampoline {
    ($name:ident => $route:path, pass_caller: $pass_caller:literal) => {
        trampoline!($name => $route, $pass_caller, false);
    };
    ($name:ident => $route:path, saved) => {
        trampoline!($name => $route, false, true);
    };
    ($name:ident => $route:path, $pass_caller:literal, $saved:literal) => {
        #[cfg(target_arch = "x86_64")]
        #[unsafe(naked)]
        #[cfg_attr(not(test), unsafe(no_mangle))]
        unsafe extern "C" fn $name() {
            // Seven pushes leave the stack aligned for the call.
            std::arch::naked_asm!(
                ".cfi_startproc",
                "push rdi; push rsi; push rdx; push rcx; push r8; push r9; push rax",
                ".cfi_adjust_cfa_offset 56",
                ".if {saved}",
                "mov rdi, rsp",
                ".endif",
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
                saved = const $saved as u8,
                pass_caller = const $pass_caller as u8,
            )
        }

        #[cfg(target_arch = "aarch64")]
        #[unsafe(naked)]
        #[cfg_attr(not(test), unsafe(no_mangle))]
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
                ".if {saved}",
                "mov x0, sp",
                ".endif",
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
                saved = const $saved as u8,
                pass_caller = const $pass_caller as u8,
            )
        }
    };
}

pub(crate) use trampoline;

/// A call's registers, as a trampoline has saved them on the stack.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Saved(*const usize);

impl Saved {
    #[inline(always)]
    pub fn return_address(self) -> usize {
        // SAFETY: only a trampoline makes one, and that is where it leaves the address.
        unsafe { *self.0.add(if cfg!(target_arch = "x86_64") { 7 } else { 1 }) }
    }

    /// An integer argument. `returns_object` is for a C++ function that returns a class by value.
    ///
    /// # Safety
    /// The function must have that argument, among its first seven words.
    #[inline(always)]
    pub unsafe fn argument(self, place: usize, returns_object: bool) -> usize {
        let slot = match place + usize::from(returns_object) {
            // The result's address has a register of its own there.
            _ if cfg!(target_arch = "aarch64") => 2 + place,
            in_register @ ..6 => 6 - in_register,
            on_stack => 2 + on_stack,
        };
        // SAFETY: that is a saved register, or an argument of the caller's on the stack.
        unsafe { *self.0.add(slot) }
    }
}
