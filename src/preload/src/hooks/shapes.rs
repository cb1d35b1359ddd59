//! Notes the shape and the type of each tensor that PyTorch is about to allocate, so that a refusal
//! can say what it was for. A mangled name spells its signature, so a PyTorch whose functions
//! differ is simply not hooked.

use crate::elf::{Saved, Scope, Symbol, trampoline};
use crate::state::making::Making;
use crate::state::thread::Thread;

/// Each function is given with the places of its `IntArrayRef` of sizes and of its `ScalarType`.
macro_rules! makers {
    ($($name:ident { sizes: $sizes:literal, dtype: $dtype:expr, returns_object: $returns:literal })*) => {$(
        #[allow(non_snake_case)]
        mod $name {
            use super::*;

            extern "C-unwind" fn route(call: Saved) -> usize {
                static NEXT: Symbol = Symbol::named(concat!(stringify!($name), "\0"), Scope::Next);
                // SAFETY: the mangled name says that the function has these arguments.
                let argument = |place| unsafe { call.argument(place, $returns) };
                let dtype: Option<usize> = $dtype;
                Thread::current().making.set(Making {
                    return_address: call.return_address(),
                    sizes: argument($sizes),
                    rank: argument($sizes + 1),
                    dtype: dtype.map(|place| argument(place) as u8),
                });
                // Only a program that has the real one calls this.
                NEXT.address().unwrap_or(libc::abort as *const () as usize)
            }

            trampoline!($name => route, saved);
        }
    )*};
}

makers! {
    _ZN2at6detail13empty_genericEN3c108ArrayRefIlEEPNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeESt8optionalINS1_12MemoryFormatEE
        { sizes: 0, dtype: Some(4), returns_object: true }
    _ZN2at6detail21empty_strided_genericEN3c108ArrayRefIlEES3_PNS1_9AllocatorENS1_14DispatchKeySetENS1_10ScalarTypeE
        { sizes: 0, dtype: Some(6), returns_object: true }
    _ZN2at6native12resize_cuda_ERKNS_6TensorEN3c108ArrayRefIlEESt8optionalINS4_12MemoryFormatEE
        { sizes: 1, dtype: None, returns_object: false }
}
