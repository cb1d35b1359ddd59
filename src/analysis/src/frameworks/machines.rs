//! What is different about GPUs whose memory is not simply their own.

use gpuwatch_trace::GpuMemory;

/// What a reader must know to read the figures of such a GPU.
pub(crate) fn caveat(memory: GpuMemory) -> Option<&'static str> {
    match memory {
        GpuMemory::Dedicated => None,
        GpuMemory::Wsl => Some(
            "under WSL2, Windows keeps in the host's RAM what does not fit on the GPU, so a job \
             slows down before it is refused; contexts and other programs have no size there",
        ),
        GpuMemory::Shared => Some(
            "the GPU shares the host's RAM, so other programs and the page cache take its room, \
             moving data to the CPU frees none, and the kernel may kill the job before it is refused",
        ),
    }
}

/// What is in the part of such a GPU that the traces do not explain.
pub(crate) fn unexplained(memory: GpuMemory) -> Option<&'static str> {
    match memory {
        GpuMemory::Dedicated => None,
        GpuMemory::Wsl => Some("WSL2 hides contexts and Windows' programs"),
        GpuMemory::Shared => Some("the host's own use of the RAM, and its page cache"),
    }
}
