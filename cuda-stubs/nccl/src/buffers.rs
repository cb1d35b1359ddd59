//! What a communicator takes from CUDA, and how each thing is given back.

use crate::cuda::*;
use crate::errors::INVALID_ARGUMENT;
use crate::lock;
use crate::settings::Settings;
use sim_core::ffi::{Out, Status, fetch};
use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Mutex;

#[derive(Clone, Copy)]
pub enum Resource {
    /// Virtual memory that is mapped: our own, a peer's, or a multicast object.
    Mapped {
        address: u64,
        bytes: u64,
        handle: u64,
    },
    Plain(u64),
    /// A peer's plain block.
    Opened(u64),
    Pinned(u64),
    Binding {
        object: u64,
        device: i32,
        bytes: u64,
    },
    Stream(u64),
    Pool(u64),
}

impl Resource {
    /// Device memory on the current GPU.
    pub fn allocate(settings: Settings, bytes: u64) -> Status<Self> {
        if !settings.virtual_memory {
            return relaxed(|| fetch(|out| cudaMalloc(out, bytes))).map(Self::Plain);
        }
        let properties = on_device(device()?);
        let bytes = bytes.next_multiple_of(fetch(|out| {
            cuMemGetAllocationGranularity(out, &properties, 0)
        })?);
        Self::map(fetch(|out| cuMemCreate(out, bytes, &properties, 0))?, bytes)
    }

    pub fn pin(bytes: u64) -> Status<Self> {
        const MAPPED: u32 = 2;
        relaxed(|| fetch(|out| cudaHostAlloc(out, bytes, MAPPED))).map(Self::Pinned)
    }

    /// Maps a handle for the current GPU to read and write.
    pub fn map(handle: u64, bytes: u64) -> Status<Self> {
        let address = fetch(|out| cuMemAddressReserve(out, bytes, 0, 0, 0))?;
        cuMemMap(address, bytes, 0, handle, 0)?;
        cuMemSetAccess(address, bytes, &[1, device()?, 3], 1)?;
        Ok(Self::Mapped {
            address,
            bytes,
            handle,
        })
    }

    /// What a peer needs to import it: a handle to ask this process for and its size, or an IPC handle.
    pub fn ticket(self) -> Status<IpcHandle> {
        match self {
            Self::Mapped { handle, bytes, .. } => Ok(IpcHandle([handle, bytes, 0, 0, 0, 0, 0, 0])),
            Self::Plain(address) => fetch(|out| cudaIpcGetMemHandle(out, address)),
            _ => Err(INVALID_ARGUMENT),
        }
    }

    pub fn release(self) -> Status {
        match self {
            Self::Mapped { address, bytes, .. } => {
                let handle = fetch(|out| cuMemRetainAllocationHandle(out, address))?;
                cuMemRelease(handle)?;
                cuMemUnmap(address, bytes)?;
                cuMemRelease(handle)?;
                cuMemAddressFree(address, bytes)
            }
            Self::Plain(address) => cudaFree(address),
            Self::Opened(address) => cudaIpcCloseMemHandle(address),
            Self::Pinned(address) => cudaFreeHost(address),
            Self::Binding {
                object,
                device,
                bytes,
            } => cuMulticastUnbind(object, device, 0, bytes),
            Self::Stream(stream) => cudaStreamDestroy(stream),
            Self::Pool(pool) => cudaMemPoolDestroy(pool),
        }
    }
}

pub fn import(descriptor: OwnedFd) -> Status<u64> {
    fetch(|out| cuMemImportFromShareableHandle(out, descriptor.as_raw_fd() as u64, 1))
}

/// What the program has taken with `ncclMemAlloc`, by address.
static LENT: Mutex<BTreeMap<u64, Resource>> = Mutex::new(BTreeMap::new());

api! {
    fn ncclMemAlloc(out: Out<u64>, bytes: u64) {
        let buffer = Resource::allocate(Settings::from_env()?, bytes)?;
        let (Resource::Mapped { address, .. } | Resource::Plain(address)) = buffer else {
            return Err(INVALID_ARGUMENT);
        };
        lock(&LENT).insert(address, buffer);
        out.set(address)
    }

    fn ncclMemFree(address: u64) {
        let buffer = lock(&LENT).remove(&address);
        buffer.ok_or(INVALID_ARGUMENT)?.release()
    }

    /// Registering a buffer takes nothing.
    fn ncclCommRegister(_communicator: u64, address: u64, _bytes: u64, handle: Out<u64>) {
        handle.set(address)
    }
}

sim_core::fixed_status! { 0 => ncclCommDeregister }
