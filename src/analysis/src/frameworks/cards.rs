//! Real cards, for `gpuwatch fit`. `docs/fit.md` has the source of each figure.

/// Sizes are in MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    /// As `--gpu` takes it.
    pub name: &'static str,
    /// As `nvidia-smi` shows it.
    pub total: u64,
    /// What the driver keeps for itself.
    pub reserved: u64,
    /// What a process holds outside PyTorch's allocator: its context, and its libraries' handles.
    pub overhead: u64,
    /// The compute capability, such as 86 for 8.6.
    pub capability: u32,
    /// A word of the driver's name for it.
    product: &'static str,
}

const fn card(
    name: &'static str,
    product: &'static str,
    total: u64,
    reserved: u64,
    overhead: u64,
    capability: u32,
) -> Card {
    Card {
        name,
        total,
        reserved,
        overhead,
        capability,
        product,
    }
}

/// The overhead of a card for which none was measured follows the threads that it can hold.
const fn by_threads(multiprocessors: u64, threads_each: u64) -> u64 {
    35 + multiprocessors * threads_each * 23 / 10 / 1024
}

#[rustfmt::skip]
pub const CARDS: [Card; 17] = [
    card("b200", "B200", 183_359, 729, by_threads(148, 2048), 100),
    card("h200", "H200", 143_771, 614, 676, 90),
    card("h100", "H100", 81_559, 479, 676, 90),
    card("a100", "A100", 81_920, 869, 520, 80),
    card("a100-40gb", "A100", 40_960, 512, 520, 80),
    card("l40s", "L40S", 46_068, 609, 520, 89),
    card("l4", "L4", 23_034, 475, 236, 89),
    card("a10g", "A10G", 23_028, 435, by_threads(80, 1536), 86),
    card("v100-32gb", "V100", 32_768, 276, 370, 70),
    card("v100", "V100", 16_384, 236, 370, 70),
    card("t4", "T4", 15_360, 388, 140, 75),
    card("rtx5090", "5090", 32_607, 484, 607, 120),
    card("rtx4090", "4090", 24_564, 434, 480, 89),
    card("rtx4080-super", "4080", 16_376, 434, by_threads(80, 1536), 89),
    card("rtx3090", "3090", 24_576, 316, 300, 86),
    card("rtx3060", "3060", 12_288, 368, by_threads(28, 1536), 86),
    card("rtx2080-super", "2080", 8192, 408, by_threads(48, 1024), 75),
];

impl Card {
    /// A card that is known only by its size in MiB. It has the overheads of the nearest in size,
    /// and the first compute capability that has bfloat16 and fused attention.
    pub fn sized(total: u64) -> Self {
        let nearest = CARDS.iter().min_by_key(|card| card.total.abs_diff(total));
        let nearest = nearest.unwrap_or(&CARDS[0]);
        Self {
            total,
            reserved: nearest.reserved.min(total / 4),
            capability: 80,
            ..*nearest
        }
    }

    /// The card that the driver describes so.
    pub(crate) fn of(product: &str, total_bytes: u64) -> Option<&'static Self> {
        CARDS.iter().find(|card| {
            product.split([' ', '-']).any(|word| word == card.product)
                && card.total.abs_diff(total_bytes >> 20) <= card.reserved + card.total / 100
        })
    }
}
