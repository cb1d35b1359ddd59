//! The simulated machine, as the `GPUSIM_*` variables describe it.
//!
//! `docs/simulator.md` has those that shape a card. These others are for tests:
//!
//! | After `GPUSIM_` | Meaning | Default |
//! |---|---|---|
//! | `SEED` | Makes UUIDs and context costs differ between machines | 0 |
//! | `MIG` | MIG slices on each card. There are 32 GPUs at most, with them | none |
//! | `CONTEXT_SPREAD_MB`, `CONTEXT_GROWTH_MB` | The most that a context costs beyond `CONTEXT_MB`, and what launches 1, 10 and 100 add | 64, 48 |
//! | `TOTAL_HAS_RESERVED` | `1`: CUDA's size of a GPU includes `RESERVED_MB`, as NVML's does | 0 |
//! | `MODULE_MB` | What a module's code, or an instantiated graph, takes | 0 |
//! | `REFUSE` | Driver calls, with commas, that always fail for lack of memory | none |
//! | `CAP_MB` | Refuses this process past this much on a GPU, contexts included | none |
//! | `OVERCOMMIT` | `1`: requests are granted though the GPU is full | 0 |
//! | `INTEGRATED` | `1`: the GPUs say that they share the host's memory | 0 |
//! | `MPS` | `1`: processes are clients of MPS, and in NVML's list of those alone | 0 |
//! | `GRAPHICS_MB` | Memory that only NVML sees, taken with the first context on a GPU | 0 |
//! | `MULTICAST` | `1`: the GPUs support multicast, and NCCL uses it | 0 |
//! | `IMPORT_NAMES` | The GPU that an imported handle names: `exporter`, `importer` or `nothing` | `exporter` |
//! | `MULTICAST_NAMES` | The same for a multicast handle: `nothing` or `importer` | `nothing` |
//! | `NCCL_CHANNELS` | A communicator's channels | 24 |
//! | `NCCL_SET_UP_THREAD` | `1`: set-up runs on a thread of its own, as before NCCL 2.28 | 0 |
//! | `NVML` | `broken`: `nvmlInit` fails. In tests, `absent` removes the library | |
//! | `NVML_LISTS` | `all` processes; all with `zero-bytes`; or those of the caller's `container` | `all` |
//! | `CONTAINER` | Numbers the container that this process is in | 0 |
//! | `NVML_PID_SHIFT` | Added to NVML's pids, as from another PID namespace | 0 |
//! | `NVML_V3_BYTES` | The size of a `_v3` process record, 24 or 32 | 24 |
//! | `PRIVATE_PRIMARY` | `1`: the runtime opens primary contexts without the public call | 0 |
//! | `DRIVER_VERSION` | The CUDA version that the driver claims | 13050 |
//! | `HOSTNAME` | The host's name, where `cuda-stubs/hostname.c` is preloaded | |

use crate::MIB;
use crate::books::MAX_GPUS;
use std::env;
use std::path::PathBuf;

/// Something with memory of its own: a whole card, or one MIG slice.
#[derive(Clone)]
pub struct Gpu {
    pub card: usize,
    pub slice: Option<usize>,
    /// What processes can have: the card's size, less what the driver reserves.
    pub total: u64,
}

/// What the driver says of a handle that another process exported.
#[derive(Clone, Copy, PartialEq)]
pub enum ImportNames {
    Exporter,
    /// The GPU of the caller's current context.
    Importer,
    /// The query fails.
    Nothing,
}

impl ImportNames {
    const WORDS: [(&str, Self); 3] = [
        ("exporter", Self::Exporter),
        ("importer", Self::Importer),
        ("nothing", Self::Nothing),
    ];
}

pub struct Config {
    pub dir: PathBuf,
    pub gpus: Vec<Gpu>,
    pub cards: usize,
    pub seed: u64,
    pub context_base: u64,
    pub context_spread: u64,
    pub context_growth: u64,
    pub cap: Option<u64>,
    /// Whether requests succeed though the GPU is full.
    pub overcommit: bool,
    /// The compute capability, such as 86 for 8.6.
    pub capability: i32,
    pub graphics: u64,
    /// What the driver keeps of each GPU for itself.
    pub reserved: u64,
    /// Whether CUDA's figure for a GPU's size includes `reserved`, as NVML's does.
    pub total_has_reserved: bool,
    /// What loading a module, or instantiating a graph, takes.
    pub module: u64,
    pub multicast: bool,
    /// Whether the GPUs say that they share the host's memory.
    pub integrated: bool,
    /// Whether every process is a client of MPS.
    pub mps: bool,
    pub import_names: ImportNames,
    pub multicast_names: ImportNames,
    /// Driver calls that always fail for lack of memory.
    pub refused_calls: Vec<String>,
    /// Numbers the container that this process is in.
    pub container: u32,
}

/// A numeric variable, or `default` where it is unset or empty.
pub fn number(name: &str, default: u64) -> Result<u64, String> {
    match env::var(name) {
        Ok(text) if !text.is_empty() => parse(name, &text),
        _ => Ok(default),
    }
}

/// A variable that is one of some words, or the first of them where it is unset or empty.
pub fn choice<T: Copy>(name: &str, words: &[(&str, T)]) -> Result<T, String> {
    let text = env::var(name).unwrap_or_default();
    let found = words.iter().find(|word| text.is_empty() || word.0 == text);
    found.map(|word| word.1).ok_or_else(|| {
        let known: Vec<_> = words.iter().map(|word| word.0).collect();
        format!("{name}={text} is not one of {}", known.join(", "))
    })
}

fn parse(name: &str, text: &str) -> Result<u64, String> {
    let value: Result<u32, _> = text.trim().parse();
    value
        .map(u64::from)
        .map_err(|_| format!("{name}={text} is not a whole number"))
}

/// The CUDA version that the driver claims, as `cuDriverGetVersion` spells it.
pub fn driver_version() -> i32 {
    const DEFAULT: u64 = 13050;
    number("GPUSIM_DRIVER_VERSION", DEFAULT).unwrap_or(DEFAULT) as i32
}

impl Config {
    pub fn from_env() -> Result<Self, String> {
        let cards = number("GPUSIM_GPUS", 4)? as usize;
        let slices = number("GPUSIM_MIG", 0)? as usize;
        if cards.saturating_mul(slices.max(1)) > MAX_GPUS {
            return Err(format!(
                "GPUSIM_GPUS and GPUSIM_MIG ask for more than {MAX_GPUS} GPUs"
            ));
        }
        let sizes = env::var("GPUSIM_MEMORY_MB").unwrap_or_else(|_| "16384".into());
        let sizes = sizes.split(',').map(|size| parse("GPUSIM_MEMORY_MB", size));
        let sizes = sizes.collect::<Result<Vec<_>, _>>()?;
        let reserved = number("GPUSIM_RESERVED_MB", 0)? * MIB;
        let share = |size: u64| size / slices.max(1) as u64 * MIB;
        if sizes.iter().any(|&size| share(size) < reserved) {
            return Err("GPUSIM_RESERVED_MB is more than a GPU has".into());
        }
        let gpus = (0..cards).flat_map(|card| {
            let total = share(sizes[card.min(sizes.len() - 1)]) - reserved;
            (0..slices.max(1)).map(move |i| Gpu {
                card,
                slice: (slices > 0).then_some(i),
                total,
            })
        });
        let dir = env::var_os("GPUSIM_DIR")
            .ok_or("GPUSIM_DIR is not set; run the command through scripts/simulate")?;
        let refused_calls = env::var("GPUSIM_REFUSE").unwrap_or_default();
        let [_, importer, nothing] = ImportNames::WORDS;
        Ok(Self {
            dir: dir.into(),
            gpus: gpus.collect(),
            cards,
            seed: number("GPUSIM_SEED", 0)?,
            context_base: number("GPUSIM_CONTEXT_MB", 300)? * MIB,
            context_spread: number("GPUSIM_CONTEXT_SPREAD_MB", 64)? * MIB,
            context_growth: number("GPUSIM_CONTEXT_GROWTH_MB", 48)? * MIB,
            cap: Some(number("GPUSIM_CAP_MB", 0)? * MIB).filter(|&cap| cap > 0),
            overcommit: number("GPUSIM_OVERCOMMIT", 0)? != 0,
            capability: number("GPUSIM_CAPABILITY", 80)? as i32,
            graphics: number("GPUSIM_GRAPHICS_MB", 0)? * MIB,
            reserved,
            total_has_reserved: number("GPUSIM_TOTAL_HAS_RESERVED", 0)? != 0,
            module: number("GPUSIM_MODULE_MB", 0)? * MIB,
            multicast: number("GPUSIM_MULTICAST", 0)? != 0,
            integrated: number("GPUSIM_INTEGRATED", 0)? != 0,
            mps: number("GPUSIM_MPS", 0)? != 0,
            import_names: choice("GPUSIM_IMPORT_NAMES", &ImportNames::WORDS)?,
            multicast_names: choice("GPUSIM_MULTICAST_NAMES", &[nothing, importer])?,
            refused_calls: refused_calls
                .split_terminator(',')
                .map(Into::into)
                .collect(),
            container: number("GPUSIM_CONTAINER", 0)? as u32,
        })
    }

    /// A GPU's size as CUDA gives it.
    pub fn cuda_total(&self, gpu: usize) -> u64 {
        self.gpus[gpu].total + u64::from(self.total_has_reserved) * self.reserved
    }

    /// Card 1's starts `a1a1a1a1` on the default node, so that a person can tell them apart.
    pub fn uuid(&self, card: usize, slice: Option<usize>) -> [u8; 16] {
        let slice = slice.map_or(0, |slice| slice as u8 + 1);
        let mut bytes = [0xa0 + card as u8; 16];
        bytes[2] ^= slice;
        bytes[3] ^= self.seed as u8;
        bytes[4..12].copy_from_slice(&[0x51, 0x4d, 0x40, slice, 0x80, 0, 0, 0]);
        bytes[12..].copy_from_slice(&(self.seed as u32).to_be_bytes());
        bytes
    }

    /// As `nvidia-smi -L` spells it.
    pub fn uuid_text(&self, card: usize, slice: Option<usize>) -> String {
        let mut text = String::from(if slice.is_some() { "MIG" } else { "GPU" });
        for (i, byte) in self.uuid(card, slice).iter().enumerate() {
            let dash = if matches!(i, 0 | 4 | 6 | 8 | 10) {
                "-"
            } else {
                ""
            };
            text += &format!("{dash}{byte:02x}");
        }
        text
    }
}

pub fn device_name(slice: Option<usize>) -> &'static str {
    if slice.is_some() {
        "Simulated GPU MIG"
    } else {
        "Simulated GPU"
    }
}

pub fn pci_bus(card: usize) -> usize {
    0x10 + card
}
