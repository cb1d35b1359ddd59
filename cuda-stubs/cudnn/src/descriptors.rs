//! Descriptors: a type and numbered attributes, behind a handle.

use crate::BAD_PARAM;
use sim_core::ffi::Status;
use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

pub const TENSOR: i32 = 17;
pub const DATA_TYPE: i32 = 901;
pub const DIMENSIONS: i32 = 902;
const IS_VIRTUAL: i32 = 907;

#[derive(Clone, Default)]
pub struct Descriptor {
    pub kind: i32,
    attributes: BTreeMap<i32, Vec<u64>>,
    /// The descriptors that were set as attributes, as they were then: the caller may destroy them.
    pub parts: BTreeMap<i32, Vec<std::sync::Arc<Descriptor>>>,
}

impl Descriptor {
    pub fn new(kind: i32) -> Self {
        Self {
            kind,
            ..Self::default()
        }
    }

    pub fn set(&mut self, attribute: i32, values: Vec<u64>) {
        self.attributes.insert(attribute, values);
    }

    pub fn values(&self, attribute: i32) -> &[u64] {
        self.attributes.get(&attribute).map_or(&[], Vec::as_slice)
    }

    pub fn first(&self, attribute: i32) -> Option<u64> {
        self.values(attribute).first().copied()
    }

    pub fn part(&self, attribute: i32) -> Status<&Self> {
        let first = self.parts.get(&attribute).and_then(|parts| parts.first());
        first.map(|part| &**part).ok_or(BAD_PARAM)
    }

    /// The bytes of this tensor, or of the tensors beneath this descriptor. A virtual one has none.
    pub fn tensor_bytes(&self) -> u64 {
        if self.kind != TENSOR {
            return self
                .parts
                .values()
                .flatten()
                .map(|part| part.tensor_bytes())
                .sum();
        }
        let element = match self.first(DATA_TYPE) {
            _ if self.first(IS_VIRTUAL) == Some(1) => 0,
            Some(1 | 10) => 8,
            Some(0 | 4) => 4,
            Some(2 | 9) => 2,
            _ => 1,
        };
        self.values(DIMENSIONS)
            .iter()
            .fold(element, |bytes: u64, &side| bytes.saturating_mul(side))
    }
}

pub struct Descriptors {
    by_handle: BTreeMap<u64, Descriptor>,
    last: u64,
}

impl Descriptors {
    pub fn insert(&mut self, descriptor: Descriptor) -> u64 {
        self.last += 0x10;
        self.by_handle.insert(self.last, descriptor);
        self.last
    }

    pub fn get(&self, handle: u64) -> Status<&Descriptor> {
        self.by_handle.get(&handle).ok_or(BAD_PARAM)
    }

    pub fn get_mut(&mut self, handle: u64) -> Status<&mut Descriptor> {
        self.by_handle.get_mut(&handle).ok_or(BAD_PARAM)
    }

    pub fn remove(&mut self, handle: u64) -> Status {
        self.by_handle.remove(&handle).map(drop).ok_or(BAD_PARAM)
    }
}

pub fn with_descriptors<T>(action: impl FnOnce(&mut Descriptors) -> Status<T>) -> Status<T> {
    static ALL: Mutex<Descriptors> = Mutex::new(Descriptors {
        by_handle: BTreeMap::new(),
        last: 0x5500_0000_0000,
    });
    action(&mut ALL.lock().unwrap_or_else(PoisonError::into_inner))
}
