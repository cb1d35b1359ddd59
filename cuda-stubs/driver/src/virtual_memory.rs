//! Virtual memory: reserved addresses, physical allocations, and the mappings between them.

use crate::addresses::Table;
use crate::driver::Driver;
use crate::errors::*;
use crate::machine::Purpose;
use crate::memory::{Block, Kind};
use sim_core::MIB;
use sim_core::ffi::{In, Out, Status};
use std::collections::BTreeMap;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;

const GRANULARITY: u64 = 2 * MIB;
const POSIX_DESCRIPTOR: u32 = 1;
const ON_DEVICE: u32 = 1;
const ON_HOST: u32 = 2;

/// How both `CUmemAllocationProp` and `CUmemPoolProps` begin.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Properties {
    allocation_type: u32,
    handle_types: u32,
    location_type: u32,
    location_id: i32,
}

struct Physical {
    /// `None` for host memory, which counts as pinned.
    gpu: Option<usize>,
    bytes: u64,
    handle_types: u32,
    imported: bool,
    /// An import enters the books when it is first mapped: until then it is only a name.
    booked: bool,
    references: u32,
    mappings: u32,
}

#[derive(Clone, Copy)]
struct Mapping {
    bytes: u64,
    handle: u64,
}

pub struct VirtualMemory {
    physical: Table<Physical>,
    /// The length of each reserved range, by its start.
    reserved: BTreeMap<u64, u64>,
    mappings: BTreeMap<u64, Mapping>,
}

impl VirtualMemory {
    pub fn new() -> Self {
        Self {
            physical: Table::new(0x5f00_0000_0000),
            reserved: BTreeMap::new(),
            mappings: BTreeMap::new(),
        }
    }

    fn held(&mut self, handle: u64) -> Status<&mut Physical> {
        self.physical
            .get_mut(handle)
            .filter(|p| p.references > 0)
            .ok_or(INVALID_VALUE)
    }

    /// The last mapping that overlaps `start..end`.
    fn overlap(&self, start: u64, end: u64) -> Option<(u64, Mapping)> {
        let (&at, &mapping) = self.mappings.range(..end).next_back()?;
        (at + mapping.bytes > start).then_some((at, mapping))
    }

    pub fn block_around(&self, address: u64) -> Option<(u64, Block)> {
        let (start, mapping) = self.overlap(address, address.checked_add(1)?)?;
        let gpu = self.physical.get(mapping.handle)?.gpu?;
        Some((
            start,
            Block {
                kind: Kind::Plain,
                bytes: mapping.bytes,
                gpu,
                owner: 0,
            },
        ))
    }
}

fn whole_granules(bytes: u64) -> Status {
    if bytes > 0 && bytes.is_multiple_of(GRANULARITY) {
        Ok(())
    } else {
        Err(INVALID_VALUE)
    }
}

impl Driver {
    /// The GPU that properties name, or `None` for the host.
    pub fn locate(&self, properties: Properties) -> Status<Option<usize>> {
        match (properties.allocation_type, properties.location_type) {
            (1, ON_DEVICE) => self.gpu(properties.location_id).map(Some),
            (1, ON_HOST..=4) => Ok(None),
            _ => Err(INVALID_VALUE),
        }
    }

    fn free_if_unused(&mut self, handle: u64) {
        let table = &mut self.virtual_memory.physical;
        let unused = |p: &Physical| p.references == 0 && p.mappings == 0;
        if !table.get(handle).is_some_and(unused) {
            return;
        }
        let Some(Physical {
            gpu,
            bytes,
            imported,
            booked: true,
            ..
        }) = table.remove(handle)
        else {
            return;
        };
        match (gpu, imported) {
            (Some(gpu), true) => self.machine.book(gpu, |a| a.imported_bytes -= bytes),
            (Some(gpu), false) => {
                self.machine.give_back(gpu, bytes);
                self.machine.book_free(gpu, bytes);
            }
            (None, true) => {}
            (None, false) => self.machine.book_pinned(-(bytes as i64)),
        }
    }
}

/// A shareable handle is a memory file that holds the GPU's index, or -1, and the size.
fn write_shareable(physical: &Physical) -> Status<i32> {
    let (name, flags) = (c"gpusim".as_ptr(), libc::MFD_CLOEXEC);
    // SAFETY: a terminated name. The call is raw because glibc 2.17 has no wrapper for it.
    let descriptor = unsafe { libc::syscall(libc::SYS_memfd_create, name, flags) } as i32;
    if descriptor < 0 {
        return Err(OPERATING_SYSTEM);
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let file = unsafe { File::from_raw_fd(descriptor) };
    let words = [
        physical.gpu.map_or(u64::MAX, |gpu| gpu as u64),
        physical.bytes,
    ];
    file.write_all_at(words.map(u64::to_ne_bytes).as_flattened(), 0)
        .or(Err(OPERATING_SYSTEM))?;
    Ok(file.into_raw_fd())
}

fn read_shareable(descriptor: i32) -> Status<(Option<usize>, u64)> {
    if descriptor < 0 {
        return Err(INVALID_VALUE);
    }
    // SAFETY: the caller's descriptor is only read, and never closed here.
    let file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
    let mut words = [[0; 8]; 2];
    file.read_exact_at(words.as_flattened_mut(), 0)
        .or(Err(INVALID_VALUE))?;
    let [gpu, bytes] = words.map(u64::from_ne_bytes);
    Ok(((gpu != u64::MAX).then_some(gpu as usize), bytes))
}

api! {
    fn cuMemGetAllocationGranularity(out: Out<u64>, properties: In<Properties>, _option: u32) |d| {
        d.locate(properties.get()?)?;
        out.set(GRANULARITY)
    }

    fn cuMemAddressReserve(out: Out<u64>, bytes: u64, _alignment: u64, _hint: u64, _flags: u64) |d| {
        out.check()?;
        whole_granules(bytes)?;
        let address = d.addresses.take(bytes)?;
        d.virtual_memory.reserved.insert(address, bytes);
        out.set(address)
    }

    fn cuMemAddressFree(address: u64, bytes: u64) |d| {
        let memory = &mut d.virtual_memory;
        if memory.reserved.get(&address) != Some(&bytes) || memory.overlap(address, address + bytes).is_some() {
            return Err(INVALID_VALUE);
        }
        memory.reserved.remove(&address);
        d.addresses.give_back(address, bytes);
        Ok(())
    }

    fn cuMemCreate(out: Out<u64>, bytes: u64, properties: In<Properties>, _flags: u64) |d| {
        out.check()?;
        whole_granules(bytes)?;
        let properties = properties.get()?;
        let handle_types = properties.handle_types;
        if handle_types & !POSIX_DESCRIPTOR != 0 {
            return Err(NOT_SUPPORTED);
        }
        let gpu = d.locate(properties)?;
        if let Some(gpu) = gpu {
            d.machine.take(gpu, bytes, Purpose::Request(bytes))?;
            d.machine.book_allocation(gpu, bytes);
        } else {
            d.machine.book_pinned(bytes as i64);
        }
        let physical = Physical { gpu, bytes, handle_types, imported: false, booked: true, references: 1, mappings: 0 };
        out.set(d.virtual_memory.physical.insert(physical))
    }

    fn cuMemRelease(handle: u64) |d| {
        d.virtual_memory.held(handle)?.references -= 1;
        d.free_if_unused(handle);
        Ok(())
    }

    /// Only a whole allocation can be mapped.
    fn cuMemMap(address: u64, bytes: u64, offset: u64, handle: u64, _flags: u64) |d| {
        whole_granules(bytes)?;
        whole_granules(address)?;
        let memory = &mut d.virtual_memory;
        let end = address.checked_add(bytes).ok_or(INVALID_VALUE)?;
        let reserved = memory.reserved.range(..=address).next_back();
        let inside = reserved.is_some_and(|(start, length)| end <= start + length);
        if !inside || offset != 0 || memory.overlap(address, end).is_some() || bytes != memory.held(handle)?.bytes {
            return Err(INVALID_VALUE);
        }
        let physical = memory.held(handle)?;
        physical.mappings += 1;
        if !std::mem::replace(&mut physical.booked, true) && let Some(gpu) = physical.gpu {
            d.machine.book(gpu, |account| account.imported_bytes += bytes);
        }
        memory.mappings.insert(address, Mapping { bytes, handle });
        Ok(())
    }

    /// The range may span several mappings, but must be made of whole ones.
    fn cuMemUnmap(address: u64, bytes: u64) |d| {
        whole_granules(bytes)?;
        let end = address.checked_add(bytes).ok_or(INVALID_VALUE)?;
        let inside: Vec<_> = d.virtual_memory.mappings.range(address..end).map(|(&at, &m)| (at, m)).collect();
        let reach = inside.iter().try_fold(address, |next, (at, m)| (*at == next).then_some(at + m.bytes));
        if reach != Some(end) {
            return Err(INVALID_VALUE);
        }
        for (at, Mapping { handle, .. }) in inside {
            d.virtual_memory.mappings.remove(&at);
            d.virtual_memory.physical.get_mut(handle).ok_or(INVALID_VALUE)?.mappings -= 1;
            d.free_if_unused(handle);
        }
        Ok(())
    }

    fn cuMemSetAccess(address: u64, bytes: u64, _descriptors: u64, _count: u64) |d| {
        d.virtual_memory.overlap(address, address.saturating_add(bytes)).map(drop).ok_or(INVALID_VALUE)
    }

    fn cuMemRetainAllocationHandle(out: Out<u64>, address: u64) |d| {
        out.check()?;
        let memory = &mut d.virtual_memory;
        let (_, mapping) = memory.overlap(address, address.saturating_add(1)).ok_or(INVALID_VALUE)?;
        memory.physical.get_mut(mapping.handle).ok_or(INVALID_VALUE)?.references += 1;
        out.set(mapping.handle)
    }

    fn cuMemGetAllocationPropertiesFromHandle(out: Out<Properties>, handle: u64) |d| {
        let &mut Physical { gpu, handle_types, .. } = d.virtual_memory.held(handle)?;
        let (location_type, location_id) = match gpu {
            Some(gpu) => (ON_DEVICE, d.device_of(gpu)?),
            None => (ON_HOST, 0),
        };
        out.cast().set([0u64; 4])?;
        out.set(Properties { allocation_type: 1, handle_types, location_type, location_id })
    }

    fn cuMemExportToShareableHandle(out: Out<i32>, handle: u64, kind: u32, _flags: u64) |d| {
        out.check()?;
        let physical = d.virtual_memory.held(handle)?;
        if kind != POSIX_DESCRIPTOR || physical.handle_types != POSIX_DESCRIPTOR {
            return Err(INVALID_VALUE);
        }
        out.set(write_shareable(physical)?)
    }

    fn cuMemImportFromShareableHandle(out: Out<u64>, descriptor: u64, kind: u32) |d| {
        out.check()?;
        if kind != POSIX_DESCRIPTOR {
            return Err(NOT_SUPPORTED);
        }
        let (gpu, bytes) = read_shareable(descriptor as i32)?;
        if let Some(gpu) = gpu {
            d.device_of(gpu)?;
        }
        let physical = Physical { gpu, bytes, handle_types: kind, imported: true, booked: false, references: 1, mappings: 0 };
        out.set(d.virtual_memory.physical.insert(physical))
    }
}
