//! One rank's part of a communicator: who its peers are, and what it holds.

use crate::buffers::Resource;
use crate::cuda::*;
use crate::errors::{INVALID_ARGUMENT, INVALID_USAGE, fail};
use crate::lock;
use crate::peers::Peers;
use crate::proxy::Proxy;
use crate::settings::Settings;
use sim_core::MIB;
use sim_core::ffi::{Status, fetch};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

/// Each channel has three small tables on the GPU.
const TABLES: [u64; 3] = [512, 4096, 1024];

/// Where a rank is.
#[derive(Clone, Copy)]
pub struct Place {
    pub node: u64,
    pub pid: u64,
    pub device: i32,
    uuid: [u64; 2],
}

/// What a set of buffers is for. Each is made when it is first needed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    Ring,
    Tree,
    Multicast,
    To(usize),
    From(usize),
}

pub struct Communicator {
    pub settings: Settings,
    pub device: i32,
    pub peers: Peers,
    pub proxy: Proxy,
    /// By rank; known once it is set up.
    places: OnceLock<Vec<Place>>,
    pub connected: Mutex<BTreeSet<Route>>,
    /// What the set-up thread took, and what the proxy thread did.
    pub held: Mutex<Vec<Resource>>,
    pub held_by_proxy: Mutex<Vec<Resource>>,
    pub splits: AtomicU64,
}

static ALL: Mutex<BTreeMap<u64, Arc<Communicator>>> = Mutex::new(BTreeMap::new());

pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Communicator {
    /// The part of making one that runs on the caller's thread. It returns the handle too.
    pub fn begin(id: u64, rank: usize, count: usize) -> Status<(u64, Arc<Self>)> {
        static NEXT: AtomicU64 = AtomicU64::new(0x5400_0000_0000);
        static PROBED: OnceLock<Status> = OnceLock::new();
        if rank >= count {
            return Err(fail(
                INVALID_ARGUMENT,
                format!("there is no rank {rank} among {count}"),
            ));
        }
        let (settings, device) = (Settings::from_env()?, device()?);
        (*PROBED
            .get_or_init(|| cuMemRelease(fetch(|out| cuMemCreate(out, 2 * MIB, &on_host(), 0))?)))?;
        cudaFree(0)?;
        let abort_flag = Resource::pin(4)?;
        let communicator = Arc::new(Self {
            settings,
            device,
            peers: Peers::listen(id, rank, count, device)?,
            proxy: Proxy::start(device)?,
            places: OnceLock::new(),
            connected: Mutex::default(),
            held: Mutex::new(vec![abort_flag]),
            held_by_proxy: Mutex::default(),
            splits: AtomicU64::new(0),
        });
        let handle = NEXT.fetch_add(0x100, Relaxed);
        lock(&ALL).insert(handle, Arc::clone(&communicator));
        Ok((handle, communicator))
    }

    pub fn get(handle: u64) -> Status<Arc<Self>> {
        lock(&ALL).get(&handle).cloned().ok_or(INVALID_ARGUMENT)
    }

    pub fn keep(&self, resource: Resource) -> Resource {
        lock(&self.held).push(resource);
        resource
    }

    pub fn places(&self) -> &[Place] {
        self.places.get().map_or(&[], Vec::as_slice)
    }

    pub fn everyone(&self) -> Vec<usize> {
        (0..self.peers.count).collect()
    }

    /// The ranks on this rank's node.
    pub fn neighbours(&self) -> Vec<usize> {
        let places = self.places();
        (0..places.len())
            .filter(|&rank| places[rank].node == places[self.peers.rank].node)
            .collect()
    }

    /// Waits for every rank, and learns where each is.
    fn meet(&self) -> Status {
        let node = digest(std::env::var_os("GPUSIM_DIR"));
        let [first, second] = fetch(|out| cuDeviceGetUuid(out, self.device))?;
        let own = [
            node,
            std::process::id().into(),
            self.device as u64,
            first,
            second,
        ];
        let place = |words: Vec<u64>| Place {
            node: words[0],
            pid: words[1],
            device: words[2] as i32,
            uuid: [words[3], words[4]],
        };
        let places: Vec<Place> = self
            .peers
            .exchange(&self.everyone(), &own)?
            .into_iter()
            .map(place)
            .collect();
        let gpus: BTreeSet<_> = places
            .iter()
            .map(|place| (place.node, place.uuid))
            .collect();
        if gpus.len() < places.len() && !self.settings.ranks_may_share_a_gpu {
            return Err(fail(
                INVALID_USAGE,
                "Duplicate GPU detected: several ranks are on one GPU",
            ));
        }
        self.places.get_or_init(|| places);
        Ok(())
    }

    /// The rest of making one.
    pub fn set_up(&self) -> Status {
        fetch(|out| cudaFuncGetAttributes(out, KERNEL))?;
        for _ in 0..2 {
            self.keep(Resource::Stream(fetch(|out| {
                cudaStreamCreateWithFlags(out, 1)
            })?));
        }
        self.keep(Resource::Pool(fetch(|out| {
            cudaMemPoolCreate(out, &on_device(self.device))
        })?));
        self.meet()?;
        for bytes in TABLES.repeat(self.settings.channels) {
            self.keep(Resource::allocate(self.settings, bytes)?);
        }
        self.keep(Resource::pin(MIB)?);
        if self.has_multicast()? {
            self.bind_multicast(2 * MIB)?;
        }
        self.peers.exchange(&self.neighbours(), &[]).map(drop)
    }

    pub fn destroy(handle: u64) -> Status {
        let communicator = lock(&ALL).remove(&handle).ok_or(INVALID_ARGUMENT)?;
        communicator.peers.abort();
        let take = |held| std::mem::take(&mut *lock(held));
        let release = |held: Vec<Resource>| held.into_iter().rev().try_for_each(Resource::release);
        with_device(communicator.device, || release(take(&communicator.held)))?;
        let buffers = take(&communicator.held_by_proxy);
        communicator.proxy.run(move || release(buffers))
    }
}
