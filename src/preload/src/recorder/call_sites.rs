//! From "here" to a site's id. A stack is decoded only the first time that it is seen.

use gpuwatch_trace::{Gap, SiteId};

use super::{Call, Recorder};
use crate::hash::Map;
use crate::stack::{self, Rarity, Sites, Stack, native, python};
use crate::system::lock;
use crate::system::thread::{Label, Thread};

/// Code that is generated in a loop makes ever new fingerprints of the same few sites.
pub const MOST_FINGERPRINTS: usize = 200_000;

pub struct CallSites {
    sites: Sites,
    by_fingerprint: Map<u64, SiteId>,
}

impl CallSites {
    pub fn new(max_bytes: u64) -> Self {
        Self {
            sites: Sites::new(max_bytes),
            by_fingerprint: Map::default(),
        }
    }
}

/// Adds to a table that only saves work, and so can be emptied or go without.
pub fn cache<T>(table: &mut Map<u64, T>, key: u64, value: T) {
    if table.len() >= MOST_FINGERPRINTS {
        table.clear();
    }
    if table.try_reserve(1).is_ok() {
        table.insert(key, value);
    }
}

impl Recorder {
    fn intern(&self, stack: Stack, rarity: Rarity) -> Option<SiteId> {
        let t = self.now();
        lock(&self.sites)
            .sites
            .intern(stack, rarity, t, |record| self.journal.define(record))
    }

    /// The site of the calling thread, whose stack has this fingerprint.
    pub(super) fn site(
        &self,
        label: &Label,
        fingerprint: u64,
        native: &[usize],
        rarity: Rarity,
    ) -> Option<SiteId> {
        let sites = lock(&self.sites);
        if let Some(&site) = sites.by_fingerprint.get(&fingerprint) {
            return Some(site);
        }
        let has_room = sites.sites.has_room(rarity);
        drop(sites);
        if !has_room {
            self.note(Gap::Capacity, "too many distinct call sites; the bytes of further ones are counted without a site");
            // A rare event can still be at a site that is known under another fingerprint.
            if rarity == Rarity::Ordinary {
                return None;
            }
        }
        let stack = Stack::here(label, native);
        if label.main {
            self.notice_environment(stack.python.spawn_index);
        }
        let site = self.intern(stack, rarity)?;
        cache(&mut lock(&self.sites).by_fingerprint, fingerprint, site);
        Some(site)
    }

    /// The calling thread's site with its native stack, for an event that gets a line of its own.
    pub(super) fn rare_site(&self, thread: &Thread) -> Option<SiteId> {
        stack::look_for_new_libraries();
        let (label, native) = (thread.fresh_label(), native::unwind());
        self.site(
            &label,
            stack::fingerprint(&label, &native).0,
            &native,
            Rarity::Rare,
        )
    }

    /// Where the main thread stands. Only the writer thread can ask.
    pub(super) fn main_thread_site(&self, rarity: Rarity) -> Option<SiteId> {
        self.intern(
            Stack {
                python: python::main_thread_frames()?,
                main: true,
                ..Stack::default()
            },
            rarity,
        )
    }
}

impl Call {
    pub(super) fn rare_site(&self) -> Option<SiteId> {
        self.recorder.rare_site(self.thread)
    }
}
