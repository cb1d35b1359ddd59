//! Two ways to read the interpreter's memory, so that one walker serves both.

use std::fs::File;
use std::os::unix::fs::FileExt;

pub trait Memory {
    /// Fills `buffer` from `address`.
    fn read(&self, address: usize, buffer: &mut [u8]) -> Option<()>;

    #[inline(always)]
    fn array<const N: usize>(&self, address: usize) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    #[inline(always)]
    fn word(&self, address: usize) -> Option<usize> {
        self.array(address).map(usize::from_ne_bytes)
    }

    #[inline(always)]
    fn integer(&self, address: usize) -> Option<i32> {
        self.array(address).map(i32::from_ne_bytes)
    }

    fn bytes(&self, address: usize, length: usize) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(length).ok()?;
        bytes.resize(length, 0);
        self.read(address, &mut bytes).map(|()| bytes)
    }
}

/// Plain loads.
pub struct Direct(());

impl Direct {
    /// # Safety
    /// Every address read through it must be mapped.
    pub unsafe fn new() -> Self {
        Self(())
    }
}

impl Memory for Direct {
    #[inline(always)]
    fn read(&self, address: usize, buffer: &mut [u8]) -> Option<()> {
        // SAFETY: whoever made this value vouches for the address, and `buffer` is our own.
        unsafe {
            std::ptr::copy_nonoverlapping(address as *const u8, buffer.as_mut_ptr(), buffer.len())
        };
        Some(())
    }
}

/// Reads through the kernel, which turns a bad address into an error.
pub struct Checked(File);

impl Checked {
    pub fn open() -> Option<Self> {
        File::open("/proc/self/mem").ok().map(Self)
    }
}

impl Memory for Checked {
    fn read(&self, address: usize, buffer: &mut [u8]) -> Option<()> {
        self.0.read_exact_at(buffer, address as u64).ok()
    }
}
