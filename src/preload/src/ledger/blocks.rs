//! A table of live blocks, by key.
//!
//! Most blocks die young. They pass through a small direct-mapped table that stays in the CPU's
//! cache, and only those that are pushed out of it reach the hash table, however large that is.
//! That has its keys inline and is probed linearly, so that a free misses the cache only once.

use super::Block;
use crate::hash::mix;
use crate::sys::prefetch;

const RECENT_BITS: u32 = 10;
const MOST_BLOCKS: usize = 3_500_000;
/// At most three quarters are used. So many take 112 MB.
const MOST_SLOTS: usize = MOST_BLOCKS / 3 * 4 + 4;

/// No block has the key 0, which marks a free slot.
type Slot = (u64, Block);

#[derive(Default)]
pub struct Blocks {
    /// Empty until the first block.
    recent: Vec<Slot>,
    /// The latest to be pushed out. It waits here while its place in `older` is being loaded.
    leaving: Slot,
    older: Older,
}

/// The table could not grow.
pub struct Full;

#[derive(Default)]
struct Older {
    slots: Vec<Slot>,
    used: usize,
}

impl Older {
    #[inline(always)]
    fn home(&self, key: u64) -> usize {
        ((u128::from(mix(key, 0)) * self.slots.len() as u128) >> 64) as usize
    }

    #[inline(always)]
    fn after(&self, place: usize) -> usize {
        Some(place + 1)
            .filter(|&next| next < self.slots.len())
            .unwrap_or(0)
    }

    /// The key's slot, or else the free one where it would go. `None` if there are no slots.
    #[inline(always)]
    fn place(&self, key: u64) -> Option<usize> {
        let mut place = self.home(key);
        while ![key, 0].contains(&self.slots.get(place)?.0) {
            place = self.after(place);
        }
        Some(place)
    }

    fn make_room(&mut self) -> Result<(), Full> {
        if self.used < self.slots.len() / 4 * 3 {
            return Ok(());
        }
        let (length, mut slots) = ((self.slots.len() * 2).clamp(64, MOST_SLOTS), Vec::new());
        if length == self.slots.len() || slots.try_reserve_exact(length).is_err() {
            return Err(Full);
        }
        slots.resize(length, Slot::default());
        let old = std::mem::replace(self, Self { slots, used: 0 });
        for slot in old.slots.into_iter().filter(|slot| slot.0 != 0) {
            self.insert(slot);
        }
        Ok(())
    }

    /// There must be room. Returns the block that had the key.
    fn insert(&mut self, slot: Slot) -> Option<Block> {
        let place = self.place(slot.0)?;
        let (key, stale) = std::mem::replace(&mut self.slots[place], slot);
        self.used += usize::from(key == 0);
        (key != 0).then_some(stale)
    }

    /// Empties a slot, and moves back those after it that a search would no longer reach.
    fn remove_at(&mut self, mut hole: usize) {
        let (length, mut place) = (self.slots.len(), self.after(hole));
        while let key @ 1.. = self.slots[place].0 {
            let behind = |from: usize| place + length * usize::from(from > place) - from;
            if behind(self.home(key)) >= behind(hole) {
                (self.slots[hole], hole) = (self.slots[place], place);
            }
            place = self.after(place);
        }
        self.slots[hole].0 = 0;
        self.used -= 1;
    }

    fn remove(&mut self, key: u64) -> Option<Block> {
        let place = self.place(key)?;
        let (1.., block) = self.slots[place] else {
            return None;
        };
        self.remove_at(place);
        Some(block)
    }
}

#[inline(always)]
fn slot_of(key: u64) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RECENT_BITS)) as usize
}

impl Blocks {
    #[inline(always)]
    pub fn expect(&self, key: u64) {
        prefetch(self.recent.as_ptr().wrapping_add(slot_of(key)));
    }

    /// Can return a block whose key has been used again, which shows that it was freed unseen.
    #[inline(always)]
    pub fn insert(&mut self, key: u64, block: Block) -> Result<Option<Block>, Full> {
        match self.recent.get_mut(slot_of(key)) {
            Some(slot @ (0, _)) => {
                *slot = (key, block);
                Ok(None)
            }
            _ => self.displace(key, block),
        }
    }

    fn displace(&mut self, key: u64, block: Block) -> Result<Option<Block>, Full> {
        self.older.make_room()?;
        self.recent.resize(1 << RECENT_BITS, Slot::default());
        let pushed = match std::mem::replace(&mut self.recent[slot_of(key)], (key, block)) {
            (0, _) => return Ok(None),
            (same, stale) if same == key => return Ok(Some(stale)),
            pushed => pushed,
        };
        let home = self.older.home(pushed.0);
        prefetch(self.older.slots.as_ptr().wrapping_add(home));
        prefetch(self.older.slots.as_ptr().wrapping_add(home + 2));
        Ok(match std::mem::replace(&mut self.leaving, pushed) {
            (0, _) => None,
            waited => self.older.insert(waited),
        })
    }

    #[inline(always)]
    pub fn remove(&mut self, key: u64) -> Option<Block> {
        let slot = match self.recent.get_mut(slot_of(key)) {
            _ if key == 0 => return None,
            Some(slot) if slot.0 == key => slot,
            _ if self.leaving.0 == key => &mut self.leaving,
            _ => return self.older.remove(key),
        };
        slot.0 = 0;
        Some(slot.1)
    }

    pub fn get(&self, key: u64) -> Option<Block> {
        let older = self.older.place(key).map(|place| &self.older.slots[place]);
        let slots = [self.recent.get(slot_of(key)), Some(&self.leaving), older];
        let found = slots.into_iter().flatten().find(|slot| slot.0 == key);
        found.filter(|_| key != 0).map(|slot| slot.1)
    }

    /// The slots that [`Self::iter`] has to go through.
    pub fn extent(&self) -> usize {
        self.recent.len() + self.older.slots.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = Slot> {
        let all = self.recent.iter().chain([&self.leaving]);
        let all = all.chain(&self.older.slots);
        all.copied().filter(|slot| slot.0 != 0)
    }

    /// `keep` may be asked again about a block that it has kept.
    pub fn retain(&mut self, mut keep: impl FnMut(Block) -> bool) {
        for place in 0..self.older.slots.len() {
            while matches!(self.older.slots[place], (1.., block) if !keep(block)) {
                self.older.remove_at(place);
            }
        }
        for (key, block) in self.recent.iter_mut().chain([&mut self.leaving]) {
            if *key != 0 && !keep(*block) {
                *key = 0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_map() {
        for keys in [50, 3000, 40_000] {
            let (mut blocks, mut map) = (Blocks::default(), BTreeMap::new());
            for turn in 1..200_000 {
                let key = (mix(turn, keys) % keys + 1) * 512;
                assert_eq!(blocks.get(key).map(|it| it.bytes), map.get(&key).copied());
                if let Some(bytes) = map.remove(&key) {
                    assert_eq!(blocks.remove(key).map(|it| it.bytes), Some(bytes));
                } else {
                    assert!(blocks.remove(key).is_none());
                    let stale = blocks.insert(key, Block::new(turn, 0, None));
                    assert!(matches!(stale, Ok(None)));
                    map.insert(key, turn);
                }
                if turn % 30_000 == 0 {
                    blocks.retain(|block| block.bytes % 3 != 0);
                    map.retain(|_, bytes| *bytes % 3 != 0);
                }
            }
            let listed = blocks.iter().map(|(key, block)| (key, block.bytes));
            assert_eq!(blocks.iter().count(), map.len());
            assert_eq!(BTreeMap::from_iter(listed), map);
        }
    }
}
