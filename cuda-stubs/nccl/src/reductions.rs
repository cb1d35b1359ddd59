//! Data types, and reducing the ranks' elements to one.

use crate::errors::INVALID_ARGUMENT;
use crate::lock;
use half::{bf16, f16};
use sim_core::ffi::{In, Out, Status};
use std::collections::BTreeMap;
use std::sync::Mutex;

/// Each has its size in bytes.
#[derive(Clone, Copy)]
pub enum DataType {
    Signed(usize),
    Unsigned(usize),
    Float(usize),
    BrainFloat,
}

impl DataType {
    /// The two floats of one byte are moved, and reduced as if they were integers.
    pub fn new(code: u32) -> Status<Self> {
        use DataType::*;
        let all = [
            Signed(1),
            Unsigned(1),
            Signed(4),
            Unsigned(4),
            Signed(8),
            Unsigned(8),
            Float(2),
            Float(4),
            Float(8),
            BrainFloat,
            Unsigned(1),
            Unsigned(1),
        ];
        all.get(code as usize).copied().ok_or(INVALID_ARGUMENT)
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Signed(bytes) | Self::Unsigned(bytes) | Self::Float(bytes) => bytes,
            Self::BrainFloat => 2,
        }
    }

    fn integer(self, element: &[u8]) -> i128 {
        let negative = matches!(self, Self::Signed(_)) && element[element.len() - 1] >= 0x80;
        element.iter().rfold(-i128::from(negative), |value, &byte| {
            value << 8 | i128::from(byte)
        })
    }

    fn float(self, element: &[u8]) -> f64 {
        let bits = self.integer(element);
        match self {
            Self::BrainFloat => bf16::from_bits(bits as u16).into(),
            Self::Float(2) => f16::from_bits(bits as u16).into(),
            Self::Float(4) => f32::from_bits(bits as u32).into(),
            Self::Float(_) => f64::from_bits(bits as u64),
            _ => bits as f64,
        }
    }

    fn bits_of(self, value: f64) -> i128 {
        match self {
            Self::BrainFloat => bf16::from_f64(value).to_bits().into(),
            Self::Float(2) => f16::from_f64(value).to_bits().into(),
            Self::Float(4) => (value as f32).to_bits().into(),
            _ => value.to_bits().into(),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Reduction {
    /// Each term is multiplied by this first.
    Sum(f64),
    Product,
    Max,
    Min,
    Average,
}

const BUILT_IN: [Reduction; 5] = [
    Reduction::Sum(1.0),
    Reduction::Product,
    Reduction::Max,
    Reduction::Min,
    Reduction::Average,
];

/// The sums that the program has defined, by their codes.
static SCALED_SUMS: Mutex<BTreeMap<u32, Reduction>> = Mutex::new(BTreeMap::new());

impl Reduction {
    pub fn new(code: u32) -> Status<Self> {
        let built_in = BUILT_IN.get(code as usize).copied();
        built_in
            .or_else(|| lock(&SCALED_SUMS).get(&code).copied())
            .ok_or(INVALID_ARGUMENT)
    }

    fn of_integers(self, values: impl ExactSizeIterator<Item = i128>) -> i128 {
        let count = values.len() as i128;
        match self {
            Self::Sum(scale) => values.sum::<i128>().wrapping_mul(scale as i128),
            Self::Product => values.fold(1, i128::wrapping_mul),
            Self::Max => values.fold(i128::MIN, i128::max),
            Self::Min => values.fold(i128::MAX, i128::min),
            Self::Average => values.sum::<i128>() / count,
        }
    }

    fn of_floats(self, values: impl ExactSizeIterator<Item = f64>) -> f64 {
        let count = values.len() as f64;
        match self {
            Self::Sum(scale) => values.sum::<f64>() * scale,
            Self::Product => values.product(),
            Self::Max => values.fold(f64::NEG_INFINITY, f64::max),
            Self::Min => values.fold(f64::INFINITY, f64::min),
            Self::Average => values.sum::<f64>() / count,
        }
    }

    /// `parts` has one rank's elements each, and all are equally long.
    pub fn apply(self, kind: DataType, parts: &[Vec<u8>]) -> Vec<u8> {
        let mut result = vec![0; parts[0].len()];
        for (index, out) in result.chunks_exact_mut(kind.bytes()).enumerate() {
            let elements = parts
                .iter()
                .map(|part| &part[index * kind.bytes()..][..kind.bytes()]);
            let bits = match kind {
                DataType::Signed(_) | DataType::Unsigned(_) => {
                    self.of_integers(elements.map(|e| kind.integer(e)))
                }
                _ => kind.bits_of(self.of_floats(elements.map(|e| kind.float(e)))),
            };
            out.copy_from_slice(&bits.to_le_bytes()[..kind.bytes()]);
        }
        result
    }
}

api! {
    /// Every rank's terms are scaled by this rank's factor.
    fn ncclRedOpCreatePreMulSum(out: Out<u32>, factor: In<u8>, kind: u32) {
        let kind = DataType::new(kind)?;
        let factor = (0..kind.bytes()).map(|index| factor.get_at(index)).collect::<Status<Vec<u8>>>()?;
        let mut sums = lock(&SCALED_SUMS);
        let code = sums.last_key_value().map_or(BUILT_IN.len() as u32, |(last, _)| last + 1);
        sums.insert(code, Reduction::Sum(kind.float(&factor)));
        out.set(code)
    }

    fn ncclRedOpDestroy(code: u32) {
        lock(&SCALED_SUMS).remove(&code).map(drop).ok_or(INVALID_ARGUMENT)
    }
}
