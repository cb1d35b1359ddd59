//! What the visible GPUs say about themselves.

use crate::errors::*;
use crate::state::*;
use sim_core::config::{Config, Gpu, device_name, pci_bus};
use sim_core::ffi::{Out, Status};
use std::ffi::c_char;

impl Driver {
    pub fn ordinal(&self, device: i32) -> Status<usize> {
        usize::try_from(device)
            .ok()
            .filter(|&i| i < self.visible.len())
            .ok_or(INVALID_DEVICE)
    }

    /// The device's index on the machine.
    pub fn gpu(&self, device: i32) -> Status<usize> {
        Ok(self.visible[self.ordinal(device)?])
    }

    /// The ordinal under which this process sees a GPU of the machine.
    pub fn device_of(&self, gpu: usize) -> Status<i32> {
        self.visible
            .iter()
            .position(|&seen| seen == gpu)
            .map(|i| i as i32)
            .ok_or(INVALID_DEVICE)
    }

    fn hardware(&self, device: i32) -> Status<&Gpu> {
        Ok(&self.machine.config.gpus[self.gpu(device)?])
    }
}

/// The figures are those of an A100, but for the compute capability.
fn attribute(which: i32, gpu: &Gpu, config: &Config) -> Status<i32> {
    Ok(match which {
        1..=3 => 1024,        // threads in a block; its x and y
        4 => 64,              // its z
        5 | 11 => i32::MAX,   // grid x; pitch
        6 | 7 => 65535,       // grid y and z
        8 => 48 << 10,        // shared memory of a block
        9 | 12 | 82 => 65536, // constant memory; registers of a block, of a multiprocessor
        10 => 32,             // warp
        13 | 36 => 1_410_000, // clock rates
        14 => 512,            // texture alignment
        16 => 108,            // multiprocessors
        18 => config.integrated.into(),
        33 => pci_bus(gpu.card) as i32,
        37 => 5120,     // bus width
        38 => 40 << 20, // L2 cache
        39 => 2048,     // threads of a multiprocessor
        75 => config.capability / 10,
        76 => config.capability % 10,
        81 => 164 << 10, // shared memory of a multiprocessor
        97 => 163 << 10, // shared memory of a block, opted in
        106 => 32,       // blocks of a multiprocessor
        132 => config.multicast.into(),
        133 => config.mps.into(),
        // Host mapping, concurrent kernels, unified addressing, stream priorities, managed
        // memory, cooperative launch, registration, virtual memory and its descriptors, pools.
        19 | 31 | 41 | 78 | 83 | 89 | 95 | 99 | 102 | 103 | 115 => 1,
        _ if (1..256).contains(&which) => 0,
        _ => return Err(INVALID_VALUE),
    })
}

api! {
    fn cuDeviceGetCount(out: Out<i32>) |d| {
        out.set(d.visible.len() as i32)
    }

    fn cuDeviceGet(out: Out<i32>, ordinal: i32) |d| {
        out.set(d.ordinal(ordinal)? as i32)
    }

    fn cuDeviceGetName(out: Out<c_char>, length: i32, device: i32) |d| {
        out.set_text(device_name(d.hardware(device)?.slice), length.max(0) as usize)
    }

    fn cuDeviceTotalMem_v2(out: Out<u64>, device: i32) |d| {
        out.set(d.machine.config.cuda_total(d.gpu(device)?))
    }

    fn cuDeviceGetAttribute(out: Out<i32>, which: i32, device: i32) |d| {
        out.set(attribute(which, d.hardware(device)?, &d.machine.config)?)
    }

    fn cuDeviceGetPCIBusId(out: Out<c_char>, length: i32, device: i32) |d| {
        let bus = pci_bus(d.hardware(device)?.card);
        out.set_text(&format!("0000:{bus:02X}:00.0"), length.max(0) as usize)
    }

    /// The old form names the card, even for a MIG slice.
    fn cuDeviceGetUuid(out: Out<[u8; 16]>, device: i32) |d| {
        out.set(d.machine.config.uuid(d.hardware(device)?.card, None))
    }

    fn cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: i32) |d| {
        let gpu = d.hardware(device)?;
        out.set(d.machine.config.uuid(gpu.card, gpu.slice))
    }

    fn cuDeviceCanAccessPeer(out: Out<i32>, device: i32, peer: i32) |d| {
        let (one, other) = (d.hardware(device)?, d.hardware(peer)?);
        out.set((one.card != other.card && one.slice.is_none()).into())
    }

    /// Not CUDA's: takes memory as a renderer does, where only NVML sees it.
    fn gpusimGraphicsAlloc(device: i32, bytes: u64) |d| {
        d.machine.take_for_graphics(d.gpu(device)?, bytes)
    }
}
