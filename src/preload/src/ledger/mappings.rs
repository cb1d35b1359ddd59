//! Who still refers to each piece of virtual memory. It is free only once every handle to it is
//! released and every mapping of it is gone.

use std::collections::BTreeMap;

use crate::hash::Map;

/// A piece's key in the ledger. A handle would not do: the driver can reuse one that was
/// released while its memory is still mapped.
pub type Key = u64;

#[derive(Clone, Copy)]
pub struct Mapping {
    pub address: u64,
    bytes: u64,
    pub key: Key,
}

struct Piece {
    /// Handles and mappings.
    references: u64,
    /// An import of memory that has not been mapped yet.
    size_unknown: bool,
}

#[derive(Default)]
pub struct Mappings {
    pieces: Map<Key, Piece>,
    /// A handle's piece, and how many times it has yet to be released.
    handles: Map<u64, (Key, u64)>,
    by_address: BTreeMap<u64, Mapping>,
    last_key: Key,
}

impl Mappings {
    pub fn created(&mut self, handle: u64, imported: bool) -> Key {
        let key = match self.handles.get(&handle) {
            // Importing the same memory again can give the same handle.
            Some(&(key, _)) if imported => key,
            _ => {
                self.handles.remove(&handle);
                self.last_key += 1;
                self.last_key
            }
        };
        self.pieces
            .entry(key)
            .or_insert(Piece {
                references: 0,
                size_unknown: imported,
            })
            .references += 1;
        self.put_handle(handle, key);
        key
    }

    /// Returns the key if this is an import's first mapping.
    pub fn mapped(&mut self, address: u64, bytes: u64, handle: u64) -> Option<Key> {
        let &(key, _) = self.handles.get(&handle)?;
        self.put_mapping(Mapping {
            address,
            bytes,
            key,
        });
        let piece = self.pieces.get_mut(&key)?;
        piece.references += 1;
        std::mem::take(&mut piece.size_unknown).then_some(key)
    }

    /// A handle has turned out to be a multicast object's, which is no memory of anyone's.
    pub fn mark_as_multicast(&mut self, handle: u64) {
        if let Some(piece) =
            (self.handles.get(&handle)).and_then(|(key, _)| self.pieces.get_mut(key))
        {
            piece.size_unknown = false;
        }
    }

    /// `None` if the heap has no room for the list.
    pub fn all(&self) -> Option<Vec<Mapping>> {
        let mut all = Vec::new();
        all.try_reserve_exact(self.by_address.len()).ok()?;
        all.extend(self.by_address.values());
        Some(all)
    }

    /// A further handle to whatever is mapped at `address`.
    pub fn retained(&mut self, handle: u64, address: u64) {
        let below = self
            .by_address
            .range(..=address)
            .next_back()
            .map(|(_, &mapping)| mapping);
        if let Some(mapping) = below.filter(|mapping| address - mapping.address < mapping.bytes)
            && let Some(piece) = self.pieces.get_mut(&mapping.key)
        {
            piece.references += 1;
            self.put_handle(handle, mapping.key);
        }
    }

    /// The reference counts until it is dropped, or put back.
    pub fn take_handle(&mut self, handle: u64) -> Option<Key> {
        let (key, count) = self.handles.remove(&handle)?;
        if count > 1 {
            self.handles.insert(handle, (key, count - 1));
        }
        Some(key)
    }

    pub fn put_handle(&mut self, handle: u64, key: Key) {
        self.handles.entry(handle).or_insert((key, 0)).1 += 1;
    }

    /// One call can unmap many neighbours. Each counts until it is dropped, or put back.
    pub fn take_range(&mut self, address: u64, bytes: u64) -> Vec<Mapping> {
        let inside = self
            .by_address
            .range(address..address.saturating_add(bytes));
        let taken: Vec<Mapping> = inside.map(|(_, &mapping)| mapping).collect();
        for mapping in &taken {
            self.by_address.remove(&mapping.address);
        }
        taken
    }

    pub fn put_mapping(&mut self, mapping: Mapping) {
        self.by_address.insert(mapping.address, mapping);
    }

    /// Says whether that was the last reference.
    pub fn drop_reference(&mut self, key: Key) -> bool {
        let Some(piece) = self.pieces.get_mut(&key) else {
            return false;
        };
        piece.references -= 1;
        piece.references == 0 && self.pieces.remove(&key).is_some()
    }
}
