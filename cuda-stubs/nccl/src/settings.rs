//! The variables that shape a communicator: NCCL's own, and the simulator's.

use crate::errors::{INVALID_USAGE, fail};
use sim_core::config::number;
use sim_core::ffi::Status;

#[derive(Clone, Copy)]
pub struct Settings {
    pub channels: usize,
    /// Buffers are virtual memory, and not plain blocks that are shared by legacy IPC.
    pub virtual_memory: bool,
    /// Multicast is used where the GPUs have it.
    pub multicast: bool,
    /// Peers on one node map each other's buffers.
    pub peer_to_peer: bool,
    pub ranks_may_share_a_gpu: bool,
    /// Set-up always runs on a new thread, as it did before NCCL 2.28.
    pub set_up_thread: bool,
}

impl Settings {
    pub fn from_env() -> Status<Self> {
        let number =
            |name, default| number(name, default).map_err(|message| fail(INVALID_USAGE, message));
        let channels = number("GPUSIM_NCCL_CHANNELS", 24)?.min(number("NCCL_MAX_NCHANNELS", 64)?);
        let virtual_memory = number("NCCL_CUMEM_ENABLE", 1)? != 0;
        Ok(Self {
            channels: channels.max(1) as usize,
            virtual_memory,
            multicast: virtual_memory && number("NCCL_NVLS_ENABLE", 1)? != 0,
            peer_to_peer: number("NCCL_P2P_DISABLE", 0)? == 0,
            ranks_may_share_a_gpu: number("NCCL_MULTI_RANK_GPU_ENABLE", 0)? != 0,
            set_up_thread: number("GPUSIM_NCCL_SET_UP_THREAD", 0)? != 0,
        })
    }
}
