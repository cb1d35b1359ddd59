//! All that is known of one refusal. It is gathered once, and causes and remedies only read it.

use std::sync::Arc;

use gpuwatch_trace::{ForwardPass, GpuMemory, Kind, Ordinal, TensorRole, Through, Training};

use super::breakdown::{self, Breakdown, Moment};
use super::census::{Part, Request, TensorGroup};
use super::fits::fits;
use super::forward_pass::{Untrained, predicts_with_gradients, untrained};
use super::growth::{Growing, LEAST_GAIN};
use super::holders::is_segment;
use super::need::Need;
use super::step::{self, Step};
use super::{batch, caps, census, refusals};
use crate::fold::{Refused, RowKey, Usage};
use crate::frameworks::allocators::{self, Profile};
use crate::job::{GpuId, ProcId, Scope};
use crate::words::MIB;
use crate::{Batch, Card, Census, NamedHolder, RowKind, Stack, Trace};

/// A small request would have fitted without almost anything. So a share of the GPU is blamed, or
/// said to contribute, only from one part in this many.
const LEAST_SHARE: u64 = 20;
/// A pass that has kept less than one part in this many did not fill the GPU.
const LEAST_RETAINED: u64 = 50;
/// The most that a context of unknown size is allowed to explain.
const UNSIZED_CONTEXT: u64 = 600 * MIB;

pub(crate) struct Evidence<'a> {
    pub id: ProcId,
    pub ordinal: Ordinal,
    pub gpu: GpuId,
    pub trace: &'a Trace,
    pub usage: &'a Usage,
    pub refused: &'a Refused,
    /// The stack with the user's line.
    pub stack: Option<&'a Arc<Stack>>,
    /// The request's size, and what it was for, if they are known.
    pub size: Option<u64>,
    pub request: Option<Request>,
    /// The allocator that was asked, and the one that has the process's cache.
    pub allocator: &'static Profile,
    pub framework: &'static Profile,
    pub breakdown: Breakdown,
    /// What the process itself held, its context included.
    pub own: u64,
    /// Whether a limit, and not a full GPU, refused the request.
    pub is_capped: bool,
    pub dominant: Option<TensorGroup>,
    pub step: Step<'a>,
    pub batch: Option<Batch>,
    pub need: Option<Need>,
    pub growing: Growing<'a>,
    pub untrained: Option<Untrained<'a>>,
    /// Whether the pass has gradients on and seems only to predict, in a job with no backward pass.
    pub predicts: bool,
    /// The card's compute capability, such as 86.
    pub capability: Option<u32>,
    pub memory: GpuMemory,
    /// How many ranks the job has.
    pub ranks: u64,
}

/// Some of the process's own allocations.
pub(crate) struct Held<'e> {
    pub key: RowKey,
    pub holder: Option<&'e NamedHolder>,
    pub bytes: u64,
}

/// The allocator that was asked, and the one that has the process's cache.
fn allocators(trace: &Trace, usage: &Usage, refused: &Refused) -> [&'static Profile; 2] {
    let (kind, site) = (refused.record.kind, refused.record.site);
    let framework = match usage.totals.tensors {
        Some(_) => &allocators::PYTORCH,
        None if kind == Kind::Tensor => &allocators::PYTORCH,
        None if trace.uses_torch() => &allocators::PYTORCH_POOL,
        None => &allocators::POOL,
    };
    let asked = match kind {
        Kind::Tensor => framework,
        Kind::Pool if usage.totals.tensors.is_none() => framework,
        Kind::Pool => &allocators::POOL,
        _ if is_segment(trace, usage, (kind, site)) && trace.library(site).is_some() => framework,
        _ => &allocators::DRIVER,
    };
    [asked, framework]
}

impl<'a> Evidence<'a> {
    pub fn gather(
        scope: Scope<'_, 'a>,
        id: ProcId,
        ordinal: Ordinal,
        refused: &'a Refused,
    ) -> Self {
        let (proc, trace, record) = (&scope[id], scope[id].trace, &refused.record);
        let (usage, gpu) = (&*trace.gpus[&ordinal], proc.gpus[&ordinal]);
        let moment = Moment {
            id,
            ordinal,
            t: record.t,
            nvml: record.nvml.as_ref(),
            refused: Some(refused),
        };
        let breakdown = breakdown::at(scope, &moment);
        let (census, own) = (breakdown.ledger.census.as_ref(), breakdown.own());
        let size = refusals::size(trace, usage, refused);
        let needed = size.map(|size| size.saturating_sub(breakdown.allocator.pending));
        let is_capped = caps::was_hit(scope, &moment, needed, &breakdown);

        let least_retained = breakdown.ledger.total_bytes.unwrap_or(own) / LEAST_RETAINED;
        let untrained = untrained(trace, usage, refused, census);
        let untrained = untrained.filter(|pass| pass.retained >= least_retained);
        let will_train = census.is_some_and(Census::will_train) && untrained.is_none();
        let step = step::at(scope, id, ordinal, refused, will_train);
        let mut growing = Growing::at_refusal(trace, usage, refused, census);
        // What an evaluation piles up for want of `no_grad` is not a leak of the training loop.
        let evaluation = untrained.as_ref().filter(|pass| pass.apart);
        growing.rows.retain(|growth| {
            let evaluated = evaluation.is_some_and(|pass| pass.rows.contains(&growth.key));
            !matches!(growth.key.0, Kind::Imported | Kind::Managed) && !evaluated
        });
        let dominant = census::dominant(trace, refused, census);
        let (request, rehearsal) = (Request::of(trace, refused), scope.surroundings.rehearsal());
        let batch = census
            .zip(step.size)
            .and_then(|(census, size)| batch::of(census, request.as_ref(), size, rehearsal));
        let need =
            Need::of(trace, refused, &step, &breakdown, dominant.as_ref(), batch).map(|need| {
                Need {
                    room: need.room - breakdown.free.filter(|_| is_capped).unwrap_or(0),
                    grows: growing.gained() >= LEAST_GAIN,
                    ..need
                }
            });
        let need = match rehearsal.zip(step.size) {
            Some((rehearsal, size)) => need.map(|need| need.after(rehearsal, trace, size)),
            None => need,
        };
        let forward = census.and_then(|census| census.forward.as_ref());
        let stack = trace.stack(record.site);
        let predicts = stack.is_some_and(|stack| predicts_with_gradients(stack, forward))
            && usage.rows.iter().all(|(_, row)| row.backward_frees == 0);
        let device = &scope.gpus[gpu].device;
        let card = device.name.as_deref().zip(device.total_bytes);
        let card = card.and_then(|(name, total)| Card::of(name, total));
        let [allocator, framework] = allocators(trace, usage, refused);
        Self {
            id,
            ordinal,
            gpu,
            trace,
            usage,
            refused,
            stack: refusals::users_stack(trace, refused),
            size,
            request,
            allocator,
            framework,
            own,
            is_capped,
            dominant,
            step,
            batch,
            need,
            growing,
            untrained,
            predicts,
            capability: device.capability.or(card.map(|card| card.capability)),
            memory: device.memory,
            ranks: proc.rank_env.and_then(|env| env.world).map_or(1, u64::from),
            breakdown,
        }
    }

    pub fn census(&self) -> Option<&Census> {
        self.breakdown.ledger.census.as_ref()
    }

    pub fn forward(&self) -> Option<&ForwardPass> {
        self.census()?.forward.as_ref()
    }

    pub fn training(&self) -> Option<&Training> {
        self.census()?.training.as_ref()
    }

    /// The stack at which the step's largest pass began.
    pub fn pass(&self) -> Option<&'a Arc<Stack>> {
        self.trace.stack(self.step.size?.site)
    }

    /// Whether the step's pass records gradients.
    pub fn has_gradients(&self) -> bool {
        step::gradients(self.trace, self.step.size.and_then(|size| size.site)) == Some(true)
    }

    pub fn total(&self) -> Option<u64> {
        self.breakdown.ledger.total_bytes
    }

    /// The process's allocations: by holder where there is a census, and otherwise by site.
    pub fn held(&self) -> Vec<Held<'_>> {
        let named = self.census().into_iter().flat_map(Census::parts);
        let named = named.map(|(holder, part)| Held {
            key: (Kind::Tensor, part.site),
            holder,
            bytes: part.bytes,
        });
        let is_other = |key: RowKey| match key.0 {
            Kind::Tensor => self.census().is_none(),
            kind => kind.is_device() && !is_segment(self.trace, self.usage, key),
        };
        let (others, holder) = (self.refused.rows.iter().filter(|row| is_other(row.0)), None);
        let others = others.map(|&(key, bytes)| Held { key, holder, bytes });
        named.chain(others).collect()
    }

    /// The unused memory that any of the allocator's requests can have.
    pub fn cache(&self) -> u64 {
        let allocator = &self.breakdown.allocator;
        let private = allocator.graph_cache + allocator.pluggable_cache;
        self.breakdown.sum(RowKind::Cache).saturating_sub(private)
    }

    /// A variable of the user's that has most of the memory without a graph, or several models.
    pub fn store(&self) -> Option<&NamedHolder> {
        self.census()?.holders.iter().find(|holder| {
            let is_data = |it: &&Part| matches!(it.role, None | Some(TensorRole::Other));
            let data: u64 = holder.parts.iter().filter(is_data).map(|it| it.bytes).sum();
            let is_large = match holder.record.models {
                2.. => holder.path.is_many() && holder.bytes > self.own / 5,
                _ => data > self.own / 2,
            };
            let is_variable = holder.through == Through::Reference && holder.function.is_none();
            holder.is_lasting() && is_variable && is_large
        })
    }

    /// The dominant group, if it is a quarter of what the process held and asked for.
    pub fn main_group(&self) -> Option<&TensorGroup> {
        let whole = self.own.saturating_add(self.size.unwrap_or(0));
        let group = self.dominant.as_ref().filter(|it| it.bytes >= whole / 4);
        // The roles say more of a model's own tensors than one shape does.
        group.filter(|it| it.kind.is_some() || !it.is_a_models())
    }

    /// The most that the process could have had: the GPU, or as much as its limit allowed.
    fn capacity(&self) -> u64 {
        self.total().filter(|_| !self.is_capped).unwrap_or(self.own)
    }

    fn free(&self) -> u64 {
        self.breakdown.free.filter(|_| !self.is_capped).unwrap_or(0)
    }

    /// What the request still lacked: an expandable segment takes it chunk by chunk.
    fn needed(&self) -> Option<u64> {
        Some(self.size?.saturating_sub(self.breakdown.allocator.pending))
    }

    pub fn is_much(&self, bytes: u64) -> bool {
        bytes > 0 && bytes >= self.capacity() / LEAST_SHARE
    }

    /// Whether so much was free that nothing explains the refusal. A call that states no size is
    /// taken to need less than an eighth of the GPU.
    pub fn had_room(&self) -> bool {
        match self.needed() {
            Some(needed) => self.free() > needed.saturating_add(self.capacity() / LEAST_SHARE),
            None => self.free() > self.capacity() / 8,
        }
    }

    /// Whether the request would have been granted with so many more bytes free.
    pub fn makes_room(&self, bytes: u64) -> bool {
        match self.needed() {
            Some(needed) => fits(needed, bytes.saturating_add(self.free())) != Some(false),
            None => bytes >= self.free() && !self.had_room(),
        }
    }

    /// The least that must be freed.
    pub fn shortfall(&self) -> Option<u64> {
        let lacking = self.needed()?.checked_sub(self.breakdown.free?)?;
        let for_step = self.need.map(|need| need.least().saturating_sub(need.room));
        (lacking > 0).then(|| lacking.max(for_step.unwrap_or(0)))
    }

    /// What no row of the ledger explains, if that could be the cause.
    pub fn unexplained(&self) -> Option<u64> {
        let contexts = self.breakdown.unsized_contexts * UNSIZED_CONTEXT;
        let bytes = self
            .breakdown
            .sum(RowKind::Unexplained)
            .saturating_sub(contexts);
        (self.is_much(bytes) && self.makes_room(bytes)).then_some(bytes)
    }

    /// Whether enough of the GPU is explained for the process's own work to be blamed.
    pub fn is_accounted_for(&self) -> bool {
        self.total().is_some() && self.unexplained().is_none()
    }

    /// How much more the process held than it ever had before its history stopped, past 2%.
    pub fn unseen_growth(&self) -> Option<u64> {
        let breakdown = &self.breakdown;
        let held = match self.usage.totals.tensors {
            Some(_) => breakdown.allocator.tensors,
            None => breakdown.sum(RowKind::Allocations) + breakdown.sum(RowKind::Library),
        };
        let more = held.checked_sub(self.usage.peak_at_gap?)?;
        (more > self.own / 50).then_some(more)
    }
}
