//! The smallest card on which a job runs, from one run that was refused nothing for good.

use std::path::Path;

use super::allocator::Requests;
use super::simulator::{Books, Machine};

/// Of the GPU that needs the most.
#[derive(Clone, Copy)]
pub struct Need {
    pub gpu: usize,
    pub bytes: u64,
    /// Without what the passes that were skipped would add.
    pub seen_bytes: u64,
    /// What a byte more of tensors is taken to cost, with the gaps that it leaves.
    pub gaps: f64,
    /// What the run took of its own card, with cache that it could have done without.
    pub peak_bytes: u64,
    /// What PyTorch's allocator had of that, and the rest.
    pub reserved: Option<u64>,
    pub overhead: u64,
    /// The peak of PyTorch's blocks alone.
    pub tensor_bytes: u64,
}

/// The logs in the simulator's state, each with the GPU that it is of.
fn requests(state: &Path, books: &Books) -> Vec<(usize, Requests)> {
    let files = std::fs::read_dir(state.join("tensors")).into_iter();
    let each = files.flatten().flatten().filter_map(|file| {
        let name = file.file_name().into_string().ok()?;
        let (pid, ordinal) = name.split_once('-')?;
        let gpu = books.gpu_of(pid.parse().ok()?, ordinal.parse().ok()?);
        Some((gpu, Requests::read(&file.path()).ok()?))
    });
    each.collect()
}

impl Need {
    /// `None` if no GPU was used.
    pub fn of(state: &Path, books: &Books, machine: &Machine, unseen_bytes: u64) -> Option<Self> {
        let logs = requests(state, books);
        let used = books.gpus.iter().enumerate();
        let each = used
            .filter(|(_, it)| it.peak_bytes > 0)
            .map(|(gpu, booked)| {
                let peak_bytes = booked.peak_bytes + machine.reserved();
                let own = || logs.iter().filter(|it| it.0 == gpu).map(|it| &it.1);
                // A process cannot make another give back its cache, so the others count as overhead.
                let reserved = own().map(|it| it.reserved_bytes).max();
                let overhead = peak_bytes.saturating_sub(reserved.unwrap_or(0));
                let rooms = own().map(|it| (it.least_room(), it.tensor_bytes));
                let (room, tensors) = rooms.max().unwrap_or_default();
                // A card that has all that the run took repeats it exactly, whatever a replay says.
                let seen_bytes = peak_bytes.min(overhead + room);
                // What is still to come is taken to leave gaps as the rest did.
                let gaps = (room as f64 / tensors.max(1) as f64).clamp(1.0, 2.0);
                Self {
                    gpu,
                    bytes: seen_bytes.saturating_add((unseen_bytes as f64 * gaps) as u64),
                    seen_bytes,
                    gaps,
                    peak_bytes,
                    reserved,
                    overhead,
                    tensor_bytes: tensors,
                }
            });
        each.rev().max_by_key(|need| need.bytes)
    }
}
