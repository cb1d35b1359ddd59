//! Addresses and handles. Both are reused as soon as they are free, which is the hardest case
//! for anything that tracks them.

use crate::errors::OUT_OF_MEMORY;
use sim_core::MIB;
use sim_core::ffi::Status;

const SMALLEST: u64 = 512;
const CHUNK: u64 = 64 * MIB;
const ALIGNMENT: u64 = 2 * MIB;

/// Hands out address space that costs no RAM until it is written to. It is never unmapped.
#[derive(Default)]
pub struct Addresses {
    /// By the logarithm of the size, rounded up.
    free: Vec<Vec<u64>>,
}

impl Addresses {
    pub fn take(&mut self, bytes: u64) -> Status<u64> {
        let size = bytes
            .max(SMALLEST)
            .checked_next_power_of_two()
            .ok_or(OUT_OF_MEMORY)?;
        let free = self.list(size);
        if free.is_empty() {
            let length = size.max((size.min(CHUNK) * 256).min(CHUNK));
            let start = map(length + ALIGNMENT)?.next_multiple_of(ALIGNMENT);
            free.extend((0..length / size).rev().map(|i| start + i * size));
        }
        free.pop().ok_or(OUT_OF_MEMORY)
    }

    pub fn give_back(&mut self, address: u64, bytes: u64) {
        self.list(bytes.max(SMALLEST).next_power_of_two())
            .push(address);
    }

    fn list(&mut self, size: u64) -> &mut Vec<u64> {
        self.free.resize_with(u64::BITS as usize, Vec::new);
        &mut self.free[size.ilog2() as usize]
    }
}

fn map(length: u64) -> Status<u64> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new mapping at an address of the kernel's choice, and advice about it alone.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), length as usize, access, flags, -1, 0);
        if start == libc::MAP_FAILED {
            return Err(OUT_OF_MEMORY);
        }
        libc::madvise(start, length as usize, libc::MADV_DONTDUMP);
        libc::madvise(start, length as usize, libc::MADV_NOHUGEPAGE);
        Ok(start as u64)
    }
}

/// Objects behind opaque handles.
pub struct Table<T> {
    base: u64,
    slots: Vec<Option<T>>,
    free: Vec<usize>,
}

impl<T> Table<T> {
    const STRIDE: u64 = 0x100;

    /// Handles start at `base`, so that one of another table is recognised as invalid.
    pub fn new(base: u64) -> Self {
        Self {
            base,
            slots: Vec::new(),
            free: Vec::new(),
        }
    }

    pub fn insert(&mut self, value: T) -> u64 {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[index] = Some(value);
        self.base + index as u64 * Self::STRIDE
    }

    fn index(&self, handle: u64) -> Option<usize> {
        let offset = handle.checked_sub(self.base)?;
        offset
            .is_multiple_of(Self::STRIDE)
            .then_some((offset / Self::STRIDE) as usize)
    }

    pub fn get(&self, handle: u64) -> Option<&T> {
        self.slots.get(self.index(handle)?)?.as_ref()
    }

    pub fn get_mut(&mut self, handle: u64) -> Option<&mut T> {
        let index = self.index(handle)?;
        self.slots.get_mut(index)?.as_mut()
    }

    pub fn remove(&mut self, handle: u64) -> Option<T> {
        let index = self.index(handle)?;
        let value = self.slots.get_mut(index)?.take()?;
        self.free.push(index);
        Some(value)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().flatten()
    }

    pub fn remove_where(&mut self, doomed: impl Fn(&T) -> bool) {
        for (index, slot) in self.slots.iter_mut().enumerate() {
            if slot.take_if(|value| doomed(value)).is_some() {
                self.free.push(index);
            }
        }
    }
}
