//! The least memory in which PyTorch's caching allocator can serve a job's requests.
//!
//! What the allocator reserves follows the room that it finds, as it gives its cache back only when
//! it is refused. So the requests of one run are replayed, by its rules, in rooms of other sizes.
//! `cuda-stubs/tensors/src/log.rs` describes the log.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

const MIB: u64 = 1 << 20;
const PAGE: u64 = 2 * MIB;
/// Requests below the first size share segments of the second.
const SHARED_BELOW: u64 = 10 * MIB;
const SHARED_SEGMENT: u64 = 20 * MIB;
/// A block is split only if more than this is left.
const LEAST_REST: u64 = MIB;
/// Rooms are tried a hundredth apart. More room can make worse gaps, so a room counts only if this
/// many after it work too.
const ALSO_ABOVE: usize = 5;

#[derive(Clone, Copy)]
enum Event {
    Take {
        bytes: u64,
        stream: u32,
    },
    /// The block of the `Take` with this number.
    Free(u32),
    /// What the small pool needs.
    Small(u64),
    EmptyCache,
}

#[derive(Default)]
pub struct Requests {
    events: Vec<Event>,
    /// Blocks of this size or more are kept whole. 0 stands for expandable segments.
    splits_below: u64,
    /// The peak of the blocks alone, and of what the allocator had in the run itself.
    pub tensor_bytes: u64,
    pub reserved_bytes: u64,
}

#[derive(Clone, Copy)]
struct Block {
    bytes: u64,
    segment: u64,
    stream: u32,
    is_free: bool,
}

#[derive(Default)]
struct Allocator {
    blocks: BTreeMap<u64, Block>,
    /// By stream, size and address, the order in which it searches.
    free: BTreeSet<(u32, u64, u64)>,
    reserved: u64,
    /// What the small pool has, and what it needs.
    small: (u64, u64),
    /// All segments so far. Later ones get lower addresses, as from the kernel.
    mapped: u64,
}

impl Allocator {
    fn release_cache(&mut self) {
        let blocks = &mut self.blocks;
        self.free.retain(|&(_, bytes, address)| {
            let next = blocks.get(&(address + bytes));
            let is_whole =
                blocks[&address].segment == address && next.is_none_or(|it| it.segment != address);
            if is_whole {
                blocks.remove(&address);
                self.reserved -= bytes;
            }
            !is_whole
        });
        self.small.0 = self.small.0.min(self.small.1);
    }

    fn make_room(&mut self, bytes: u64, room: u64) -> Option<()> {
        let has_room = |own: &Self| own.reserved + own.small.0 + bytes <= room;
        if !has_room(self) {
            self.release_cache();
        }
        has_room(self).then_some(())
    }

    fn put(&mut self, address: u64, block: Block) {
        self.blocks.insert(address, block);
        if block.is_free {
            self.free.insert((block.stream, block.bytes, address));
        }
    }

    fn take(&mut self, bytes: u64, stream: u32, splits_below: u64, room: u64) -> Option<u64> {
        let is_whole = bytes >= splits_below;
        let too_large = match is_whole {
            true => bytes + SHARED_SEGMENT,
            false => splits_below,
        };
        let suitable = (stream, bytes, 0)..(stream, too_large, 0);
        let (address, found) = match self.free.range(suitable).next().copied() {
            Some(key) => {
                self.free.remove(&key);
                (key.2, self.blocks[&key.2])
            }
            None => {
                let size = match bytes {
                    ..SHARED_BELOW => SHARED_SEGMENT,
                    _ => bytes.next_multiple_of(PAGE),
                };
                self.make_room(size, room)?;
                self.reserved += size;
                self.mapped += size;
                let segment = u64::MAX - self.mapped;
                let block = Block {
                    bytes: size,
                    segment,
                    stream,
                    is_free: true,
                };
                (segment, block)
            }
        };
        let (mut own, mut rest) = (found, found);
        own.is_free = false;
        if found.bytes - bytes > LEAST_REST && !is_whole {
            (own.bytes, rest.bytes) = (bytes, found.bytes - bytes);
            self.put(address + bytes, rest);
        }
        self.put(address, own);
        Some(address)
    }

    fn give_back(&mut self, mut address: u64) -> Option<()> {
        let mut block = self.blocks.remove(&address)?;
        let before = self.blocks.range(..address).next_back();
        let neighbours = [before, self.blocks.range(address..).next()];
        for (start, other) in neighbours
            .map(|it| it.map(|it| (*it.0, *it.1)))
            .into_iter()
            .flatten()
        {
            if other.is_free && other.segment == block.segment {
                self.blocks.remove(&start);
                self.free.remove(&(other.stream, other.bytes, start));
                (address, block.bytes) = (address.min(start), block.bytes + other.bytes);
            }
        }
        block.is_free = true;
        self.put(address, block);
        Some(())
    }
}

impl Requests {
    pub fn read(path: &Path) -> io::Result<Self> {
        let (mut file, mut record) = (BufReader::new(File::open(path)?), [[0; 8]; 6]);
        let (mut all, mut streams, mut live) = (Self::default(), HashMap::new(), HashMap::new());
        let (mut takes, mut large, mut small_before) = (0, 0u64, 0);
        while file.read_exact(record.as_flattened_mut()).is_ok() {
            let [block, bytes, stream, small, reserved, splits] = record.map(u64::from_le_bytes);
            if small != std::mem::replace(&mut small_before, small) {
                all.events.push(Event::Small(small));
            }
            large = large.saturating_add_signed(if block == 0 { 0 } else { bytes as i64 });
            all.events.extend(match (block, bytes as i64) {
                (0, -1) => Some(Event::EmptyCache),
                (0, _) => None,
                (_, ..0) => live.remove(&block).map(Event::Free),
                _ => {
                    live.insert(block, takes);
                    takes += 1;
                    let new = streams.len() as u32;
                    let stream = *streams.entry(stream).or_insert(new);
                    Some(Event::Take { bytes, stream })
                }
            });
            all.splits_below = splits;
            all.tensor_bytes = all.tensor_bytes.max(large + small);
            all.reserved_bytes = all.reserved_bytes.max(reserved);
        }
        Ok(all)
    }

    /// Succeeds if no request is refused.
    fn replay(&self, room: u64) -> Option<()> {
        let (mut allocator, mut addresses) = (Allocator::default(), Vec::new());
        for &event in &self.events {
            match event {
                Event::Take { bytes, stream } => {
                    addresses.push(allocator.take(bytes, stream, self.splits_below, room)?);
                }
                Event::Free(number) => allocator.give_back(addresses[number as usize])?,
                Event::Small(bytes) => {
                    allocator.small.1 = bytes;
                    allocator.make_room(bytes.saturating_sub(allocator.small.0), room)?;
                    allocator.small.0 = allocator.small.0.max(bytes);
                }
                Event::EmptyCache => allocator.release_cache(),
            }
        }
        Some(())
    }

    pub fn least_room(&self) -> u64 {
        // Expandable segments give back every page that no block touches.
        if self.splits_below == 0 {
            let pages = self.tensor_bytes + self.tensor_bytes / 50 + 2 * SHARED_SEGMENT;
            return pages.min(self.reserved_bytes);
        }
        let works = |room| self.replay(room).is_some();
        let mut room = self.tensor_bytes.next_multiple_of(PAGE);
        let (mut too_little, mut enough, mut in_a_row) = (room.saturating_sub(PAGE), room, 0);
        while in_a_row <= ALSO_ABOVE {
            let next = (room + 1 + room / 100).next_multiple_of(PAGE);
            match works(room) {
                true => in_a_row += 1,
                false => (too_little, enough, in_a_row) = (room, next, 0),
            }
            room = next;
        }
        while enough - too_little > PAGE.max(enough / 1000) {
            let middle = too_little.midpoint(enough) / PAGE * PAGE;
            *(if works(middle) {
                &mut enough
            } else {
                &mut too_little
            }) = middle;
        }
        enough
    }
}

#[cfg(test)]
mod tests {
    use super::Event::{EmptyCache, Free, Small};
    use super::*;

    fn take(mebibytes: u64) -> Event {
        Event::Take {
            bytes: mebibytes * MIB,
            stream: 0,
        }
    }

    fn least(events: &[Event], splits_below: u64) -> u64 {
        let requests = Requests {
            events: events.to_vec(),
            splits_below,
            ..Requests::default()
        };
        requests.least_room() / MIB
    }

    #[test]
    fn cache_that_can_be_given_back_is_no_need() {
        let events = [
            take(100),
            Free(0),
            take(200),
            Free(1),
            take(300),
            Small(PAGE),
        ];
        assert_eq!(least(&events, u64::MAX), 302);
    }

    #[test]
    fn a_block_in_a_cached_segment_keeps_all_of_it() {
        let mut events = vec![take(400), Free(0), take(30), take(380)];
        assert_eq!(least(&events, u64::MAX), 780);
        assert_eq!(least(&events, 128 * MIB), 410);
        events.insert(2, EmptyCache);
        assert_eq!(least(&events, u64::MAX), 410);
    }

    #[test]
    fn freed_neighbours_merge_and_streams_share_nothing() {
        let mut events = vec![take(2), take(8), take(8), Free(1), Free(2), take(17)];
        assert_eq!(least(&events, u64::MAX), 20);
        events[5] = Event::Take {
            bytes: 17 * MIB,
            stream: 1,
        };
        assert_eq!(least(&events, u64::MAX), 38);
    }
}
