//! A function in another object: found at its first use, and forgotten if that object is unloaded.

use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use super::objects;
use crate::sys::SavedErrno;

/// Where a symbol is looked for.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// The definition that this library's export hides: another interposer's, or the real one.
    Next,
    /// The driver's own, past any interposer. Its absence is remembered too.
    Driver,
    /// Any object's. Its absence is remembered until [`Symbol::look_again`].
    Optional,
}

pub struct Symbol {
    /// Kept in place: a pointer would be a relocation, and a page written, in every process.
    name: [u8; 144],
    scope: Scope,
    address: AtomicUsize,
    listed: AtomicBool,
    /// The symbols that were ever found form a list, which is walked after an unload.
    next: AtomicPtr<Symbol>,
}

const UNKNOWN: usize = 0;
const ABSENT: usize = 1;

static FOUND: AtomicPtr<Symbol> = AtomicPtr::new(ptr::null_mut());
static UNLOADS: AtomicU64 = AtomicU64::new(0);

/// Changes whenever a code address may have come to mean something else.
pub fn unloads() -> u64 {
    UNLOADS.load(Relaxed)
}

impl Symbol {
    /// Where assembly code finds the address. With [`Scope::Next`] it is 0 until it is known.
    pub const ADDRESS: usize = std::mem::offset_of!(Self, address);

    pub const fn new(name: &'static CStr, scope: Scope) -> Self {
        let mut bytes = [0; 144];
        let name = name.to_bytes_with_nul();
        bytes.split_at_mut(name.len()).0.copy_from_slice(name);
        Self {
            name: bytes,
            scope,
            address: AtomicUsize::new(UNKNOWN),
            listed: AtomicBool::new(false),
            next: AtomicPtr::new(ptr::null_mut()),
        }
    }

    /// For a name that a macro has put together, with its zero.
    pub const fn named(name: &'static str, scope: Scope) -> Self {
        match CStr::from_bytes_with_nul(name.as_bytes()) {
            Ok(name) => Self::new(name, scope),
            Err(_) => panic!("a name ends with its only zero"),
        }
    }

    pub fn name(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.name).unwrap_or_default()
    }

    /// Allocates nothing, and leaves `errno` and `dlerror` alone.
    #[inline]
    pub fn address(&'static self) -> Option<usize> {
        let address = self.address.load(Relaxed);
        if address > ABSENT {
            return Some(address);
        }
        (address == UNKNOWN).then(|| self.resolve())?
    }

    /// The address, if it has been found already.
    #[inline(always)]
    pub fn known(&self) -> Option<usize> {
        Some(self.address.load(Relaxed)).filter(|&address| address > ABSENT)
    }

    /// The symbol as a function pointer.
    ///
    /// # Safety
    /// `F` must be the function pointer type of this symbol.
    #[inline]
    pub unsafe fn function<F: Copy>(&'static self) -> Option<F> {
        const { assert!(size_of::<F>() == size_of::<usize>()) };
        // SAFETY: the sizes match, the address is not null, and the caller vouches for the type.
        self.address()
            .map(|address| unsafe { std::mem::transmute_copy(&address) })
    }

    #[cold]
    #[inline(never)]
    fn resolve(&'static self) -> Option<usize> {
        super::rebind::rebind();
        let _errno = SavedErrno::new();
        let next = || objects::find_after_us(|object| object.export(self.name()));
        let found = match self.scope {
            // If this library was opened by hand and not preloaded, what it hides came earlier.
            Scope::Next => next().or_else(|| {
                objects::find(|object| object.export(self.name()).filter(|_| object.is_system()))
            }),
            Scope::Driver => {
                objects::find(|object| object.is_driver().then(|| object.export(self.name())))
                    .unwrap_or_else(next)
            }
            Scope::Optional => objects::find(|object| object.export(self.name())),
        };
        if found.is_some() || self.scope != Scope::Next {
            self.claim(found.unwrap_or(ABSENT));
        }
        found
    }

    /// Forgets that the symbol was absent.
    pub fn look_again(&self) {
        let _ = self
            .address
            .compare_exchange(ABSENT, UNKNOWN, Relaxed, Relaxed);
    }

    /// Binds the symbol to `address` unless it is bound to another. Says whether it now is.
    pub fn claim(&'static self, address: usize) -> bool {
        if !self.listed.swap(true, AcqRel) {
            let _ = FOUND.fetch_update(Release, Relaxed, |head| {
                self.next.store(head, Relaxed);
                Some(ptr::from_ref(self).cast_mut())
            });
        }
        match self
            .address
            .compare_exchange(UNKNOWN, address, Relaxed, Relaxed)
        {
            Ok(_) => true,
            Err(bound) => bound == address,
        }
    }

    /// Forgets the symbols whose objects have gone: one can come back at another address.
    /// Says whether anything was unloaded since the last call.
    pub fn forget_unloaded() -> bool {
        let count = objects::unloaded_count();
        if UNLOADS.swap(count, Relaxed) == count {
            return false;
        }
        let mut next = FOUND.load(Acquire);
        // SAFETY: the list holds only statics.
        while let Some(symbol) = unsafe { next.as_ref() } {
            let address = symbol.address.load(Relaxed);
            if address != UNKNOWN && objects::at(address, |_| ()).is_none() {
                let _ = symbol
                    .address
                    .compare_exchange(address, UNKNOWN, Relaxed, Relaxed);
            }
            next = symbol.next.load(Relaxed);
        }
        true
    }
}
