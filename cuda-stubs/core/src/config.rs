//! The simulated machine, as the `GPUSIM_*` variables describe it.

use crate::MIB;
use crate::books::MAX_GPUS;
use std::env;
use std::path::PathBuf;

/// Something with memory of its own: a whole card, or one MIG slice.
#[derive(Clone)]
pub struct Gpu {
    pub card: usize,
    pub slice: Option<usize>,
    pub total: u64,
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
    pub graphics: u64,
}

/// A numeric variable, or `default` where it is unset or empty.
pub fn number(name: &str, default: u64) -> Result<u64, String> {
    match env::var(name) {
        Ok(text) if !text.is_empty() => parse(name, &text),
        _ => Ok(default),
    }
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
        let gpus = (0..cards).flat_map(|card| {
            let total = sizes[card.min(sizes.len() - 1)] / slices.max(1) as u64 * MIB;
            (0..slices.max(1)).map(move |i| Gpu {
                card,
                slice: (slices > 0).then_some(i),
                total,
            })
        });
        let dir = env::var_os("GPUSIM_DIR")
            .ok_or("GPUSIM_DIR is not set; run the command through scripts/simulate")?;
        Ok(Self {
            dir: dir.into(),
            gpus: gpus.collect(),
            cards,
            seed: number("GPUSIM_SEED", 0)?,
            context_base: number("GPUSIM_CONTEXT_MB", 300)? * MIB,
            context_spread: number("GPUSIM_CONTEXT_SPREAD_MB", 64)? * MIB,
            context_growth: number("GPUSIM_CONTEXT_GROWTH_MB", 48)? * MIB,
            cap: Some(number("GPUSIM_CAP_MB", 0)? * MIB).filter(|&cap| cap > 0),
            graphics: number("GPUSIM_GRAPHICS_MB", 0)? * MIB,
        })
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
