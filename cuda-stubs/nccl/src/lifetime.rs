//! The calls that make, split and end communicators.

use crate::communicator::{Communicator, digest};
use crate::cuda::with_device;
use crate::groups;
use sim_core::ffi::{In, Out, Status};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::Relaxed;

/// The 128 opaque bytes of a `ncclUniqueId`. The first word names the communicator.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId([u64; 16]);

fn new_id() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

fn create(out: Out<u64>, id: u64, rank: usize, count: usize) -> Status {
    let (handle, communicator) = Communicator::begin(id, rank, count)?;
    out.set(handle)?;
    groups::join(|group| group.new.push(communicator))
}

api! {
    fn ncclGetUniqueId(out: Out<UniqueId>) {
        out.set(UniqueId([new_id(); 16]))
    }

    /// A communicator that is asked not to block does so all the same.
    fn ncclCommInitRank | ncclCommInitRankConfig(out: Out<u64>, count: u32, id: UniqueId, rank: u32) {
        create(out, id.0[0], rank as usize, count as usize)
    }

    fn ncclCommInitRankScalable(out: Out<u64>, count: u32, rank: u32, _id_count: i32, ids: In<UniqueId>) {
        create(out, ids.get()?.0[0], rank as usize, count as usize)
    }

    /// With no list, the devices are the first `count`.
    fn ncclCommInitAll(out: Out<u64>, count: u32, devices: In<i32>) {
        let (id, count, mut new) = (new_id(), count as usize, Vec::new());
        for rank in 0..count {
            let device = devices.get_at(rank).unwrap_or(rank as i32);
            let (handle, communicator) = with_device(device, || Communicator::begin(id, rank, count))?;
            out.set_at(rank, handle)?;
            new.push(communicator);
        }
        groups::join(|group| group.new.extend(new))
    }

    /// A negative colour leaves the rank out.
    fn ncclCommSplit(parent: u64, colour: i32, key: i32, out: Out<u64>) {
        let parent = Communicator::get(parent)?;
        let id = digest((parent.peers.id, parent.splits.fetch_add(1, Relaxed), colour));
        let mut members = parent.everyone();
        let wishes = parent.peers.exchange(&members, &[colour as u64, key as u64])?;
        members.retain(|&rank| wishes[rank][0] as i32 == colour && colour >= 0);
        members.sort_by_key(|&rank| wishes[rank][1] as i32);
        match members.iter().position(|&rank| rank == parent.peers.rank) {
            Some(rank) => with_device(parent.device, || create(out, id, rank, members.len())),
            None => out.set(0),
        }
    }

    fn ncclCommDestroy | ncclCommAbort(handle: u64) {
        if handle == 0 { Ok(()) } else { Communicator::destroy(handle) }
    }

    fn ncclCommFinalize(handle: u64) {
        Communicator::get(handle).map(drop)
    }

    /// Every failure has been returned by its own call.
    fn ncclCommGetAsyncError(_handle: u64, out: Out<i32>) {
        out.set(0)
    }

    fn ncclCommCount(handle: u64, out: Out<u32>) {
        out.set(Communicator::get(handle)?.peers.count as u32)
    }

    fn ncclCommUserRank(handle: u64, out: Out<u32>) {
        out.set(Communicator::get(handle)?.peers.rank as u32)
    }

    fn ncclCommCuDevice(handle: u64, out: Out<i32>) {
        out.set(Communicator::get(handle)?.device)
    }
}
