//! Gives each distinct frame and stack an id, and a line the first time that it is seen.
//!
//! Only hashes are kept, so a site costs a few dozen bytes of memory however deep it is.

use std::hash::BuildHasher;

use gpuwatch_trace::{Frame, FrameId, Micros, Record, Site, SiteId};

use super::Stack;
use crate::hash::Map;

const MOST_SITES: usize = 65_536;

/// The part of a trace's size limit that is set aside for frames and sites.
pub fn allowance(max_bytes: u64) -> u64 {
    (max_bytes / 8 * 3).min(48 << 20)
}

/// Ordinary allocations leave a third of the allowance to contexts, refusals and forks.
#[derive(Clone, Copy, PartialEq)]
pub enum Rarity {
    Ordinary,
    Rare,
}

pub struct Sites {
    frames: Map<u64, FrameId>,
    sites: Map<u64, SiteId>,
    /// No less than what their lines take.
    bytes: u64,
    allowance: u64,
}

impl Sites {
    pub fn new(max_bytes: u64) -> Self {
        Self {
            frames: Map::default(),
            sites: Map::default(),
            bytes: 0,
            allowance: allowance(max_bytes),
        }
    }

    pub fn has_room(&self, rarity: Rarity) -> bool {
        let thirds = if rarity == Rarity::Rare { 3 } else { 2 };
        self.bytes < self.allowance / 3 * thirds
            && self.sites.len() < MOST_SITES / 2 * thirds as usize
    }

    /// Passes any new lines to `write`. `None` if the stack is new and there is no room for it.
    pub fn intern(
        &mut self,
        stack: Stack,
        rarity: Rarity,
        t: Micros,
        mut write: impl FnMut(Record),
    ) -> Option<SiteId> {
        let hasher = self.frames.hasher().clone();
        let keys = |frames: &[Frame]| -> Vec<u64> {
            let key =
                |f: &Frame| hasher.hash_one((&f.function, &f.file, f.line, &f.library, f.offset));
            frames.iter().map(key).collect()
        };
        let (python_keys, native_keys) = (keys(&stack.python.frames), keys(&stack.native));
        let key = hasher.hash_one((
            &python_keys,
            &native_keys,
            &stack.thread,
            stack.main,
            stack.grad,
            stack.autograd,
            stack.capturing,
        ));
        if let Some(&id) = self.sites.get(&key) {
            return Some(id);
        }
        let depth = python_keys.len() + native_keys.len();
        if !self.has_room(rarity)
            || self.frames.try_reserve(depth).is_err()
            || self.sites.try_reserve(1).is_err()
        {
            return None;
        }
        self.bytes += 110 + 6 * depth as u64;
        let mut ids = |frames: Vec<Frame>, keys: Vec<u64>| -> Vec<FrameId> {
            let id = |(frame, key): (Frame, u64)| {
                let id = self.frames.len() as FrameId;
                *self.frames.entry(key).or_insert_with(|| {
                    let texts = [&frame.function, &frame.file, &frame.library];
                    let symbol = if frame.library.is_some() { 120 } else { 0 };
                    self.bytes += 80
                        + symbol
                        + texts
                            .into_iter()
                            .flatten()
                            .map(|text| text.len() as u64)
                            .sum::<u64>();
                    write(Record::Frame(Frame { t, id, ..frame }));
                    id
                })
            };
            frames.into_iter().zip(keys).map(id).collect()
        };
        let (python, native) = (
            ids(stack.python.frames, python_keys),
            ids(stack.native, native_keys),
        );
        let id = self.sites.len() as SiteId;
        self.sites.insert(key, id);
        write(Record::Site(Site {
            t,
            id,
            python,
            native,
            thread: stack.thread,
            main: stack.main,
            grad: stack.grad,
            truncated: stack.python.truncated,
            autograd: stack.autograd,
            capturing: stack.capturing,
        }));
        Some(id)
    }
}
