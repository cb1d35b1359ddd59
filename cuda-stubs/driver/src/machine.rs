//! This process's dealings with the machine: taking GPU memory, and keeping the books.

use crate::errors::OUT_OF_MEMORY;
use sim_core::MIB;
use sim_core::books::{Account, Books};
use sim_core::config::Config;
use sim_core::ffi::Status;
use sim_core::node::Node;

/// Why memory is taken, which decides how a refusal is booked.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// An allocation of this many bytes. A pool takes a different amount from the GPU.
    Request(u64),
    Context,
    /// The driver does without if there is no room, and nobody is refused.
    Optional,
}

pub struct Machine {
    pub config: Config,
    node: Node,
    pub slot: usize,
}

impl Machine {
    pub fn join(config: Config) -> Result<Self, String> {
        let node = Node::open(&config.dir)?;
        let slot = node.join()?;
        Ok(Self { config, node, slot })
    }

    pub fn take(&self, gpu: usize, bytes: u64, purpose: Purpose) -> Status {
        let mut books = self.node.lock();
        let fits =
            |books: &Books| books.used[gpu].saturating_add(bytes) <= self.config.gpus[gpu].total;
        let held = books.processes[self.slot].accounts[gpu].held_bytes;
        let over_cap = self
            .config
            .cap
            .is_some_and(|cap| held.saturating_add(bytes) > cap);
        if over_cap || !fits(&books) {
            books.reap();
        }
        if over_cap || !fits(&books) {
            let capped = fits(&books);
            match purpose {
                Purpose::Request(asked) => books.note_refusal(self.slot, gpu, asked, capped, false),
                Purpose::Context => books.note_refusal(self.slot, gpu, bytes, capped, true),
                Purpose::Optional => {}
            }
            return Err(OUT_OF_MEMORY);
        }
        books.used[gpu] += bytes;
        books.processes[self.slot].accounts[gpu].held_bytes += bytes;
        Ok(())
    }

    pub fn give_back(&self, gpu: usize, bytes: u64) {
        let mut books = self.node.lock();
        books.used[gpu] -= bytes;
        books.processes[self.slot].accounts[gpu].held_bytes -= bytes;
    }

    pub fn book<T>(&self, gpu: usize, entry: impl FnOnce(&mut Account) -> T) -> T {
        entry(&mut self.node.lock().processes[self.slot].accounts[gpu])
    }

    pub fn book_allocation(&self, gpu: usize, bytes: u64) {
        self.book(gpu, |account| {
            account.allocations += 1;
            account.live_bytes += bytes;
            account.peak_bytes = account.peak_bytes.max(account.live_bytes);
        });
    }

    pub fn book_free(&self, gpu: usize, bytes: u64) {
        self.book(gpu, |account| {
            account.frees += 1;
            account.live_bytes -= bytes;
        });
    }

    pub fn book_pinned(&self, change: i64) {
        let process = &mut self.node.lock().processes[self.slot];
        process.pinned_bytes = process.pinned_bytes.saturating_add_signed(change);
        process.pinned_peak_bytes = process.pinned_peak_bytes.max(process.pinned_bytes);
    }

    pub fn take_for_context(&self, gpu: usize, bytes: u64, purpose: Purpose) -> Status {
        self.take(gpu, bytes, purpose)?;
        self.book(gpu, |account| {
            account.context_bytes += bytes;
            account.context_peak_bytes = account.context_peak_bytes.max(account.context_bytes);
        });
        Ok(())
    }

    pub fn take_for_graphics(&self, gpu: usize, bytes: u64) -> Status {
        self.take(gpu, bytes, Purpose::Request(bytes))?;
        self.book(gpu, |account| account.graphics_bytes += bytes);
        Ok(())
    }

    /// What a new context costs. It differs by process and GPU, so that no constant can match it.
    pub fn context_cost(&self, gpu: usize) -> u64 {
        let key = (self.config.seed << 32) + ((self.slot as u64 + 1) << 8) + gpu as u64;
        let scrambled = key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        self.config.context_base + scrambled % (self.config.context_spread / MIB + 1) * MIB
    }

    pub fn free_bytes(&self, gpu: usize) -> u64 {
        let mut books = self.node.lock();
        books.reap();
        self.config.gpus[gpu].total.saturating_sub(books.used[gpu])
    }
}
