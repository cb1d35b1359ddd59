//! The allocator's live blocks, and what has been found out about each.

use std::cmp::Reverse;
use std::ops::{Index, IndexMut};

use gpuwatch_trace::{SiteId, TensorRole};

use super::holders::HolderId;
use super::python::{Class, Object};
use crate::hash::Map;
use crate::ledger::LiveTensor;

/// Only the largest so many are looked for, which bounds the census's own memory.
const MOST_BLOCKS: usize = 400_000;
/// The allocator rounds a request up to this, and leaves in its block a rest too small to split off.
const ROUNDING: u64 = 512;
const MOST_PADDING: u64 = 1 << 20;

#[derive(Clone, Copy, Default)]
pub struct Claim {
    pub holder: Option<HolderId>,
    pub role: Option<TensorRole>,
    /// A place among the census's modules.
    pub module: Option<u32>,
}

/// What the tensor that fills a block is like.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Likeness<'p> {
    /// A place among [`Blocks::forms`].
    pub form: Option<u32>,
    pub saved_by: Option<Class<'p>>,
    pub made_by: Option<Class<'p>>,
    pub frozen: bool,
}

pub struct Block<'p> {
    pub live: LiveTensor,
    pub claim: Option<Claim>,
    pub like: Likeness<'p>,
    pub padding: u32,
    /// If its holders have only small views of it: the bytes of those.
    pub viewed: Option<u64>,
    /// If a graph has saved it in float32: whether autocast would halve it.
    pub halvable: Option<bool>,
    /// Something that the census cannot name keeps it too, so it is not stale.
    pub shared: bool,
    pub by_autograd: bool,
}

impl Block<'_> {
    pub fn holder(&self) -> Option<HolderId> {
        self.claim?.holder
    }

    /// Whether a tensor of so many bytes takes all of it.
    pub fn is_filled_by(&self, bytes: u64) -> bool {
        let slack = if bytes > MOST_PADDING {
            MOST_PADDING
        } else {
            0
        };
        (bytes..=bytes.saturating_add(slack + ROUNDING)).contains(&self.live.bytes)
    }

    /// A block's padding has no role. Any more than that is another view's.
    pub fn note_use(&mut self, bytes: u64) {
        let rest = self.live.bytes.saturating_sub(bytes) / ROUNDING * ROUNDING;
        if bytes > MOST_PADDING && rest <= MOST_PADDING {
            self.padding = rest as u32;
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct BlockId(u32);

/// A shape, and a `torch.dtype`.
pub type Form<'p> = (Vec<u64>, Object<'p>);

pub struct Blocks<'p> {
    pub all: Vec<Block<'p>>,
    /// The smallest, if there are too many.
    pub passed_over: Vec<LiveTensor>,
    pub forms: Map<Form<'p>, u32>,
    pub total: u64,
    pub unnamed: u64,
    unnamed_by_autograd: u64,
    by_address: Map<u64, BlockId>,
}

impl<'p> Index<BlockId> for Blocks<'p> {
    type Output = Block<'p>;

    fn index(&self, id: BlockId) -> &Block<'p> {
        &self.all[id.0 as usize]
    }
}

impl IndexMut<BlockId> for Blocks<'_> {
    fn index_mut(&mut self, id: BlockId) -> &mut Self::Output {
        &mut self.all[id.0 as usize]
    }
}

impl<'p> Blocks<'p> {
    /// `None` if there is no memory for the tables.
    pub fn new(
        mut live: Vec<LiveTensor>,
        mut by_autograd: impl FnMut(Option<SiteId>) -> bool,
    ) -> Option<Self> {
        let (count, excess) = (
            live.len().min(MOST_BLOCKS),
            live.len().saturating_sub(MOST_BLOCKS),
        );
        if excess > 0 {
            live.select_nth_unstable_by_key(excess, |tensor| tensor.bytes);
        }
        let (mut all, mut by_address) = (Vec::new(), Map::default());
        all.try_reserve_exact(count)
            .and(by_address.try_reserve(count))
            .ok()?;
        for live in live.drain(excess..) {
            by_address.insert(live.address, BlockId(all.len() as u32));
            all.push(Block {
                by_autograd: by_autograd(live.site),
                live,
                claim: None,
                like: Likeness::default(),
                padding: 0,
                viewed: None,
                halvable: None,
                shared: false,
            });
        }
        let sum = |test: fn(&&Block) -> bool| all.iter().filter(test).map(|it| it.live.bytes).sum();
        Some(Self {
            total: sum(|_| true),
            unnamed: sum(|_| true),
            unnamed_by_autograd: sum(|block| block.by_autograd),
            all,
            passed_over: live,
            forms: Map::default(),
            by_address,
        })
    }

    pub fn at(&self, address: u64) -> Option<BlockId> {
        self.by_address.get(&address).copied()
    }

    /// The first holder keeps a block, and the first role.
    pub fn claim(&mut self, id: BlockId, claim: Claim) {
        let block = &mut self.all[id.0 as usize];
        match &mut block.claim {
            None => {
                block.claim = Some(claim);
                self.unnamed -= block.live.bytes;
                self.unnamed_by_autograd -= if block.by_autograd {
                    block.live.bytes
                } else {
                    0
                };
            }
            Some(first) if first.role.is_none() && claim.role.is_some() => {
                *first = Claim {
                    holder: first.holder,
                    ..claim
                };
            }
            Some(_) => {}
        }
    }

    /// For a tensor of so many bytes. A variable that has a whole block goes before a slice.
    pub fn claim_view(&mut self, id: BlockId, bytes: u64, claim: Claim, is_plain: bool) {
        let block = &mut self[id];
        let is_part = bytes.saturating_add(MOST_PADDING) < block.live.bytes / 2;
        if is_part && (block.claim.is_none() || block.viewed.is_some()) {
            block.viewed = Some(block.viewed.unwrap_or(0) + bytes);
        } else if block.viewed.is_some() && is_plain {
            (block.viewed, block.claim) = (None, Some(claim));
        }
        self.claim(id, claim);
    }

    /// What a running backward pass has made, it keeps in C++.
    pub fn claim_autograds(&mut self, holder: HolderId) {
        for id in (0..self.all.len() as u32).map(BlockId) {
            if self[id].by_autograd {
                self.claim(
                    id,
                    Claim {
                        holder: Some(holder),
                        ..Claim::default()
                    },
                );
            }
        }
    }

    pub fn describe(&mut self, id: BlockId, form: Form<'p>) {
        if self.forms.try_reserve(1).is_ok() {
            let next = self.forms.len() as u32;
            self[id].like.form = Some(*self.forms.entry(form).or_insert(next));
        }
    }

    /// The share of the bytes that is worth looking further for.
    pub fn share_left(&self, in_backward: bool) -> f64 {
        let running = if in_backward {
            self.unnamed_by_autograd
        } else {
            0
        };
        (self.unnamed - running) as f64 / self.total.max(1) as f64
    }

    /// Each with its bytes, and those of them that only small views keep. The largest comes first.
    pub fn by_holder(&self) -> Vec<(HolderId, u64, u64)> {
        let mut totals = Map::<_, (u64, u64)>::default();
        for block in &self.all {
            if let Some(holder) = block.holder() {
                let (bytes, total) = (block.live.bytes, totals.entry(holder).or_default());
                let is_sliced = block.viewed.is_some_and(|viewed| viewed < bytes / 2);
                *total = (total.0 + bytes, total.1 + if is_sliced { bytes } else { 0 });
            }
        }
        let mut found = Vec::from_iter(totals.into_iter().map(|(id, sums)| (id, sums.0, sums.1)));
        found.sort_by_key(|&(id, bytes, _)| (Reverse(bytes), id));
        found
    }
}
