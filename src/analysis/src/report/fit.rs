//! The answer of `gpuwatch fit`.

use crate::Census;

output! {
    /// Whether a job fits a card. Every figure is simulated.
    #[derive(Default)]
    pub struct Fit {
        /// Whether it fits with the margin; null if that cannot be told. With `--search`, whether any value fits.
        pub fits: Option<bool>,
        /// One sentence.
        pub summary: String,
        /// Always `simulated`.
        pub basis: &'static str,
        /// The name given to `--gpu`.
        pub card: Option<&'static str>,
        /// The size of one GPU.
        pub capacity_bytes: u64,
        /// The smallest card that runs the job. Null for a leak with no known end.
        pub needed_bytes: Option<u64>,
        /// The part of that which is outside PyTorch's allocator.
        pub overhead_bytes: Option<u64>,
        /// What PyTorch's allocator took on this card, with cache that it could do without.
        pub reserved_bytes: Option<u64>,
        /// The optimizer steps that were run; 0 for a job without any.
        pub steps: u64,
        /// What was seen, out of `training`, `evaluation` and `generation`.
        pub phases: Vec<&'static str>,
        /// For a job that keeps gaining memory: the steps after which the card is full.
        pub full_after_steps: Option<u64>,
        /// With `--search`: the largest value that fits. The figures are its own.
        pub largest: Option<u64>,
        /// Each run that the verdict rests on, in order.
        pub trials: Vec<Trial>,
        /// The simulator's median and worst error against runs on a real card, as fractions.
        pub error: [f64; 2],
        /// Whether the need is within that worst error of the card's size.
        pub is_close: bool,
        /// What was assumed, and what makes the answer unsure.
        pub caveats: Vec<String>,
        /// The end of the job's output, if it failed for another reason than memory.
        pub output: Vec<String>,
        /// The largest census on the fullest GPU, from the run that gave `needed_bytes`.
        pub census: Option<Census>,
    }

    /// One run of the job on simulated GPUs.
    pub struct Trial {
        /// What `{}` stood for; null without `--search`.
        pub value: Option<u64>,
        /// Null if it cannot be told from this run.
        pub fits: Option<bool>,
        /// The smallest card that runs it.
        pub needed_bytes: Option<u64>,
        /// Whether that is only a lower bound, as the job ran out of memory.
        pub at_least: bool,
        /// Whether requests beyond the card's size were granted, to learn the whole need.
        pub unlimited: bool,
    }
}
