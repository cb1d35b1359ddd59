//! From "here" to a site's id. A stack is decoded only the first time that it is seen.

use std::sync::Mutex;

use gpuwatch_trace::{Gap, SiteId};

use super::identity::Identity;
use super::thread::Thread;
use crate::hash::{Map, cache};
use crate::journal::Journal;
use crate::stack::{self, Label, Place, Rarity, Sites, Stack, native, python};
use crate::sys::lock;

pub struct CallSites {
    journal: &'static Journal,
    identity: &'static Identity,
    table: Mutex<Table>,
}

struct Table {
    sites: Sites,
    by_fingerprint: Map<u64, SiteId>,
    places: Map<SiteId, Place>,
}

impl CallSites {
    pub fn new(journal: &'static Journal, identity: &'static Identity) -> Self {
        let table = Mutex::new(Table {
            sites: Sites::new(journal.config.max_bytes),
            by_fingerprint: Map::default(),
            places: Map::default(),
        });
        Self {
            journal,
            identity,
            table,
        }
    }

    fn intern(&self, stack: Stack, rarity: Rarity) -> Option<SiteId> {
        let (t, define) = (self.journal.now(), |record| self.journal.define(record));
        lock(&self.table).sites.intern(stack, rarity, t, define)
    }

    /// The site of the calling thread, whose stack has this fingerprint.
    #[cold]
    pub fn here(
        &self,
        label: &Label,
        fingerprint: u64,
        native: &[usize],
        rarity: Rarity,
    ) -> Option<SiteId> {
        let table = lock(&self.table);
        if let Some(&site) = table.by_fingerprint.get(&fingerprint) {
            return Some(site);
        }
        let has_room = table.sites.has_room(rarity);
        drop(table);
        if !has_room {
            let detail = "too many distinct call sites; the bytes of further \
                 ones are counted without a site";
            self.journal.note(Gap::Capacity, detail);
            // A rare event can still be at a site that is known under another fingerprint.
            if rarity == Rarity::Ordinary {
                return None;
            }
        }
        let stack = Stack::here(label, native);
        if label.main {
            self.identity.refresh(stack.python.spawn_index);
        }
        let place = Place::of(&stack);
        let site = self.intern(stack, rarity)?;
        let mut table = lock(&self.table);
        cache(&mut table.by_fingerprint, fingerprint, site);
        if table.places.try_reserve(1).is_ok() {
            table.places.insert(site, place);
        }
        Some(site)
    }

    pub fn place(&self, site: Option<SiteId>) -> Place {
        let known = site.and_then(|site| lock(&self.table).places.get(&site).copied());
        known.unwrap_or_default()
    }

    /// The calling thread's site with its native stack, for an event that gets a line of its own.
    pub fn of_rare_event(&self, thread: &Thread) -> Option<SiteId> {
        self.with_native(thread, &native::unwind())
    }

    pub fn with_native(&self, thread: &Thread, native: &[usize]) -> Option<SiteId> {
        stack::look_for_new_libraries();
        let label = thread.fresh_label();
        let (fingerprint, _) = stack::fingerprint(&label, native);
        self.here(&label, fingerprint, native, Rarity::Rare)
    }

    pub fn of_traceback(&self, stack: Stack) -> Option<SiteId> {
        self.intern(stack, Rarity::Rare)
    }

    /// Where the main thread stands. Only the writer thread can ask.
    pub fn of_main_thread(&self, rarity: Rarity) -> Option<SiteId> {
        let stack = Stack {
            python: python::main_thread_frames()?,
            main: true,
            ..Stack::default()
        };
        self.intern(stack, rarity)
    }
}
