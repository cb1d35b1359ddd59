//! Hooks on CUDA arrays, whose size has to be worked out from their shape.

use gpuwatch_trace::Kind;

use super::{Outcome, Pointer, memory, on_use};
use crate::ledger::Space;

const LAYERED_OR_CUBEMAP: u32 = 0x01 | 0x04;
/// Sparse and deferred arrays get their memory later, from `cuMemCreate`.
const WITHOUT_MEMORY: u32 = 0x40 | 0x80;

/// A `CUDA_ARRAY_DESCRIPTOR`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Array2d {
    width: u64,
    height: u64,
    format: u32,
    channels: u32,
}

/// A `CUDA_ARRAY3D_DESCRIPTOR`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Array3d {
    width: u64,
    height: u64,
    depth: u64,
    format: u32,
    channels: u32,
    flags: u32,
}

impl From<Array2d> for Array3d {
    fn from(
        Array2d {
            width,
            height,
            format,
            channels,
        }: Array2d,
    ) -> Self {
        Self {
            width,
            height,
            depth: 0,
            format,
            channels,
            flags: 0,
        }
    }
}

impl Array3d {
    fn element_bits(&self) -> u64 {
        let channels = u64::from(self.channels);
        match self.format {
            // 16-bit integers, halves, and the 16-bit normalised formats.
            0x02 | 0x09 | 0x10 | 0xc3..=0xc5 | 0xc9..=0xcb => 16 * channels,
            // 32-bit integers and floats.
            0x03 | 0x0a | 0x20 => 32 * channels,
            // Block compression: BC1 and BC4, then the others.
            0x91 | 0x92 | 0x97 | 0x98 => 4,
            0x93..=0x9e => 8,
            // NV12.
            0xb0 => 12,
            // The 8-bit formats; for the other video formats, a rough figure.
            _ => 8 * channels,
        }
    }

    fn bytes(&self, levels: u32) -> u64 {
        if self.flags & WITHOUT_MEMORY != 0 {
            return 0;
        }
        // Layers do not shrink from level to level.
        let (depth, layers) = if self.flags & LAYERED_OR_CUBEMAP == 0 {
            (self.depth, 1)
        } else {
            (1, self.depth.max(1))
        };
        let sides = [self.width, self.height, depth];
        let most_levels = (self.width | self.height | depth | 1).ilog2() + 1;
        let elements = |level: u32| {
            sides.iter().fold(layers, |count: u64, side| {
                count.saturating_mul((side >> level).max(1))
            })
        };
        let elements = (0..levels.clamp(1, most_levels))
            .map(elements)
            .fold(0, u64::saturating_add);
        elements.saturating_mul(self.element_bits()).div_ceil(8)
    }
}

pub fn create<Shape: Copy + Into<Array3d>>(
    out: Pointer<u64>,
    shape: Pointer<Shape>,
    levels: u32,
) -> impl FnOnce(Outcome) {
    on_use(move |call| {
        let bytes = shape
            .input(call.status)
            .map_or(0, |shape| shape.into().bytes(levels));
        memory::in_current_context(
            call,
            Kind::Array,
            Space::Array,
            out.result(call.status),
            bytes,
        );
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_follow_levels_layers_and_flags() {
        let floats = Array3d {
            width: 8,
            height: 4,
            depth: 2,
            format: 0x20,
            channels: 2,
            flags: 0,
        };
        assert_eq!(floats.bytes(1), 64 * 8);
        assert_eq!(floats.bytes(99), (64 + 8 + 2 + 1) * 8);
        assert_eq!(Array3d { flags: 1, ..floats }.bytes(2), (64 + 16) * 8);
        assert_eq!(
            Array3d {
                flags: 0x40,
                ..floats
            }
            .bytes(1),
            0
        );
    }
}
