//! Joins a census's names to the stacks of the allocations.

mod groups;
mod kinds;
mod modules;
mod output;
mod path;

pub use groups::{Request, TensorGroup, TensorKind};
pub(crate) use output::Part;
pub use output::{Census, ModuleUse, NamedHolder, Roles};

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use gpuwatch_trace::{
    self as trace, Arrays, CensusHolder, CensusMode, CensusProblem, CensusRow, CodeLine,
    HolderState, Kind, Ordinal, SiteId, Stage, TensorRole, Through, Trigger,
};

use crate::fold::{Refused, RowKey};
use crate::frameworks::{Sign, pytorch};
use crate::job::{Job, ProcId};
use crate::words::SECOND;
use crate::{Frame, Site, Stack, Trace};
use modules::Tree;
use path::Path;

impl NamedHolder {
    fn new(record: CensusHolder, complete: bool) -> Self {
        let finished = matches!(record.through, Through::Exception | Through::Cycle)
            || matches!(
                record.state,
                HolderState::Replaced | HolderState::History | HolderState::Orphaned
            );
        Self {
            name: record.path.concat(),
            through: record.through,
            bytes: 0,
            tensors: 0,
            site: None,
            function: record.package.as_ref().map(|line| line.function.clone()),
            roles: Roles::default(),
            // A walk that was cut short may have missed something that still uses them.
            stale: finished && complete,
            path: Path::new(&record.path),
            record,
            parts: Vec::new(),
        }
    }

    /// Whether it is a variable or the like that keeps its tensors from one pass to the next.
    pub(crate) fn is_lasting(&self) -> bool {
        !self.stale && self.record.state != HolderState::Running
    }

    pub(crate) fn bytes_from(&self, test: impl Fn(Option<SiteId>) -> bool) -> u64 {
        let parts = self.parts.iter().filter(|part| test(part.site));
        parts.map(|part| part.bytes).sum()
    }

    /// What it may have gathered from some sites: nothing if it is stale or a running call, and
    /// not the parts of the one model that is in use. `growing` are all the sites that have risen.
    fn gathered(&self, sites: &[Option<SiteId>], growing: &[Option<SiteId>]) -> u64 {
        let is_growing =
            |it: &Part| it.role == Some(TensorRole::Weights) && growing.contains(&it.site);
        let is_fixed = self.record.models == 1 && !self.parts.iter().any(is_growing);
        let is_in_use = |part: &Part| match part.role {
            Some(TensorRole::Gradients) if is_fixed => true,
            Some(TensorRole::Weights | TensorRole::Gradients | TensorRole::Optimizer) => {
                !self.path.is_many() && part.born.is_some_and(|born| born.steps == 1)
            }
            _ => false,
        };
        let own = self
            .parts
            .iter()
            .filter(|it| self.is_lasting() && sites.contains(&it.site) && !is_in_use(it));
        own.map(|part| part.bytes).sum()
    }

    /// Of several lines that store into it, the one that allocated most of what it has.
    fn store(&self, trace: &Trace) -> Option<&CodeLine> {
        let passes = |site, line: &CodeLine| {
            let mut frames = trace
                .stack(site)
                .into_iter()
                .flat_map(|stack| &stack.python);
            frames.any(|frame| frame.line == Some(line.line) && frame.path() == line.file)
        };
        match self.record.stores.as_slice() {
            [only] => Some(only),
            all => all
                .iter()
                .find(|line| self.bytes_from(|site| passes(site, line)) > self.bytes / 2),
        }
    }
}

impl Census {
    /// Every tensor, with its holder.
    pub(crate) fn parts(&self) -> impl Iterator<Item = (Option<&NamedHolder>, &Part)> {
        let holders = self.holders.iter();
        let held = holders.flat_map(|it| it.parts.iter().map(move |part| (Some(it), part)));
        held.chain(self.unheld.iter().map(|part| (None, part)))
    }

    /// The call of a model that is under way.
    pub(crate) fn running(&self) -> Option<&NamedHolder> {
        (self.holders.iter()).find(|holder| holder.record.state == HolderState::Running)
    }

    /// The user's name for the model that has the most weights.
    pub(crate) fn model(&self) -> Option<&str> {
        let weights = |model: &&String| {
            let is_within = |it: &&ModuleUse| it.model == **model;
            self.modules
                .iter()
                .filter(is_within)
                .map(|it| it.weights)
                .sum::<u64>()
        };
        let models = BTreeSet::from_iter(self.modules.iter().map(|module| &module.model));
        let model = models.into_iter().max_by_key(weights)?;
        let is_a_packages = |it: &NamedHolder| it.function.is_some() && it.name == *model;
        (!model.contains('*') && !self.holders.iter().any(is_a_packages)).then_some(model)
    }

    /// How many logits a language model that is running will make: a score for each word of its
    /// embedding, for each token of its input. Its last layer has that width, or that shape.
    pub(crate) fn logits_to_come(&self) -> Option<u64> {
        let (input, last) = (
            &self.training.as_ref()?.input,
            self.forward.as_ref()?.widths.last,
        );
        let embedding = self.groups.iter().find(|it| it.marks.embedding)?;
        let (&[batch, tokens], &words) = (&input[..], embedding.shape.first()?) else {
            return None;
        };
        (words == last || embedding.count > 1)
            .then(|| batch.saturating_mul(tokens).saturating_mul(words))
    }

    /// Whether a backward pass is to follow what the job is doing.
    pub(crate) fn will_train(&self) -> bool {
        match &self.forward {
            Some(pass) => pass.backward_follows || pass.training && pass.optimized == Some(true),
            None => self.training.iter().any(|it| !it.optimizers.is_empty()),
        }
    }

    pub(crate) fn stale(&self) -> impl Iterator<Item = &NamedHolder> {
        self.holders.iter().filter(|holder| holder.stale)
    }

    /// The largest stale holder, and its bytes with those of the others that its variable leads to.
    pub(crate) fn largest_stale(&self) -> Option<(&NamedHolder, u64)> {
        let largest = self.stale().next()?;
        let origin = |holder: &NamedHolder| (holder.path.variable(), holder.record.state);
        let alike = self
            .stale()
            .filter(|other| origin(other) == origin(largest));
        Some((largest, alike.map(|other| other.bytes).sum()))
    }

    /// The models and optimizers that the paused step does not train, and their bytes.
    pub(crate) fn idle(&self) -> (Vec<String>, u64) {
        let is_idle = |holder: &&NamedHolder| holder.record.state == HolderState::Idle;
        let idle = || self.holders.iter().filter(is_idle);
        let names = BTreeSet::from_iter(idle().map(|it| it.path.owner()));
        (Vec::from_iter(names), idle().map(|it| it.bytes).sum())
    }

    /// A row's bytes that are no leak. `growing` are the sites that have risen.
    pub(crate) fn passing(&self, (kind, site): RowKey, growing: &[Option<SiteId>]) -> u64 {
        let holders = self.holders.iter().filter(|_| kind == Kind::Tensor);
        let of =
            |it: &NamedHolder| it.bytes_from(|other| other == site) - it.gathered(&[site], growing);
        holders.map(of).sum()
    }

    /// A row's bytes that variables keep without any graph: `no_grad` would not free them.
    pub(crate) fn graphless(&self, (kind, site): RowKey) -> u64 {
        let plain = self
            .holders
            .iter()
            .filter(|holder| kind == Kind::Tensor && holder.through == Through::Reference);
        let parts = plain.flat_map(|holder| &holder.parts);
        let own =
            parts.filter(|part| part.site == site && part.role != Some(TensorRole::Activations));
        own.map(|part| part.bytes).sum()
    }

    /// The lasting holder that has the most from some sites, if that is a fair part of `bytes`.
    pub(crate) fn keeper(&self, sites: &[Option<SiteId>], bytes: u64) -> Option<&NamedHolder> {
        let share = |holder: &&NamedHolder| holder.gathered(sites, sites);
        self.holders
            .iter()
            .max_by_key(share)
            .filter(|holder| share(holder) > bytes / 4)
    }
}

fn site_of(job: &Job, id: ProcId, line: &CodeLine) -> Site {
    let frame = Frame {
        function: Some(line.function.clone()),
        file: Some(line.file.clone()),
        line: Some(line.line),
        ..Frame::default()
    };
    job.site_of(id, &frame)
}

/// A row's role and holder. What only C++ refers to goes by its stack.
fn judge(
    record: &trace::Census,
    row: &CensusRow,
    stack: Option<&Stack>,
) -> (TensorRole, Option<CensusHolder>) {
    let holder = row
        .holder
        .and_then(|place| record.holders.get(place as usize));
    let innermost = stack.and_then(|stack| stack.python.first());
    if holder.is_none() && innermost.is_some_and(|frame| frame.is(Sign::GradientBuckets)) {
        let reducer = record
            .modules
            .iter()
            .find(|module| module.reduces)
            .map(|module| CensusHolder {
                path: [&module.path[..], &[".reducer".into()]].concat(),
                ..CensusHolder::default()
            });
        return (TensorRole::Other, reducer);
    }
    let is_workspace = holder.is_none() && pytorch::WORKSPACES.contains(&row.bytes);
    let traits = stack.map(|stack| stack.traits).unwrap_or_default();
    let in_forward = traits.module_call.is_some() && !traits.building && !is_workspace;
    let running = || {
        let mut all = record
            .holders
            .iter()
            .filter(|_| in_forward && record.forward.is_some());
        all.find(|holder| holder.state == HolderState::Running)
    };
    let usual = if in_forward {
        TensorRole::Activations
    } else {
        TensorRole::Other
    };
    (row.role.unwrap_or(usual), holder.or_else(running).cloned())
}

/// A census's part on one GPU.
pub(crate) fn on_gpu(job: &Job, id: ProcId, record: &trace::Census, ordinal: Ordinal) -> Census {
    let (proc, trace, tree) = (&job[id], job[id].trace, Tree::new(&record.modules));
    let running = record
        .holders
        .iter()
        .find(|holder| holder.state == HolderState::Running);
    let running = running.and_then(|holder| Some(holder.path.split_last()?.1.concat()));
    let (mut roles, mut by_module) = (
        Roles::default(),
        vec![Roles::default(); record.modules.len()],
    );
    let (mut holders, mut module_at, mut unheld) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
    for row in record.rows.iter().filter(|row| row.gpu == ordinal) {
        let stack = trace.stack(row.site).map(|stack| &**stack);
        let (role, holder) = judge(record, row, stack);
        roles.add(role, row.bytes);
        let module = match role {
            TensorRole::Activations => *module_at
                .entry(row.site)
                .or_insert_with(|| tree.find(stack?, running.as_deref())),
            _ => row.module.map(|place| place as usize),
        };
        if let Some(own) = module.and_then(|place| by_module.get_mut(place)) {
            own.add(role, row.bytes);
        }
        let part = Part {
            site: row.site,
            role: row.role,
            born: row.born,
            bytes: row.bytes,
        };
        let Some(holder) = holder else {
            unheld.push(part);
            continue;
        };
        let named = holders
            .entry((holder.path.clone(), holder.through, holder.state))
            .or_insert_with(|| {
                NamedHolder::new(holder, record.complete || record.variables_complete)
            });
        named.bytes += row.bytes;
        named.tensors += row.tensors;
        named.roles.add(role, row.bytes);
        named.parts.push(part);
    }
    let mut holders = Vec::from_iter(holders.into_values());
    holders.sort_by_key(|holder| Reverse(holder.bytes));
    for holder in &mut holders {
        holder.site = holder.store(trace).map(|line| site_of(job, id, line));
    }
    let describe = |(place, roles): (usize, Roles)| {
        let original = record.modules[tree.roots[place]].copy_of;
        ModuleUse {
            name: tree.names[place].clone(),
            model: tree.names[tree.roots[place]].clone(),
            weights: roles.weights,
            gradients: roles.gradients,
            activations: roles.activations,
            frozen: record.modules[place].frozen,
            sharded: record.modules[place].sharded,
            copy_of: original.and_then(|place| tree.names.get(place as usize).cloned()),
        }
    };
    let blocks = tree.largest_blocks(&by_module);
    let is_alone = record.rows.iter().all(|row| row.gpu == ordinal);
    let mut modules = Vec::from_iter(by_module.into_iter().enumerate().map(describe));
    modules.retain(|module| module.weights + module.activations > 0);
    modules.sort_by_key(|module| Reverse(module.weights + module.activations));
    let mut groups = TensorGroup::all(trace, record, ordinal);
    kinds::label(trace, &mut groups);
    let elsewhere = match record.arrays {
        Some(Arrays::OnHost) => Some("the host"),
        Some(Arrays::Spread) => Some("all its GPUs"),
        Some(Arrays::OnGpu) | None => None,
    };
    let gpu = proc.gpus.get(&ordinal).filter(|_| elsewhere.is_none());
    let place = gpu.map_or(elsewhere.unwrap_or("a GPU").into(), |&gpu| {
        job.gpu_name(gpu)
    });
    Census {
        host: trace.header.host.clone(),
        pid: proc.pid(),
        rank: proc.rank,
        gpu: gpu.and_then(|&gpu| job.gpus[gpu].device.uuid.clone()),
        at_us: proc.offset_us + record.t,
        trigger: record.trigger,
        arrays: record.arrays,
        complete: record.complete,
        pause_us: record.pause_us,
        objects: record.objects,
        tensor_bytes: bytes_on(record, ordinal),
        named_bytes: holders.iter().map(|holder| holder.bytes).sum(),
        roles,
        holders,
        modules,
        label: format!("{} on {place}", job.name(id)),
        trace_id: trace.header.id.clone(),
        forward: record.forward.clone(),
        training: record.training.clone().filter(|_| is_alone),
        blocks,
        unheld,
        cast_bytes: kinds::cast_bytes(trace, &groups),
        groups,
    }
}

fn bytes_on(record: &trace::Census, ordinal: Ordinal) -> u64 {
    let rows = record.rows.iter().filter(|row| row.gpu == ordinal);
    rows.map(|row| row.bytes).sum()
}

/// The census of a refusal. A job that retries in the same state has only its first.
pub(crate) fn at_refusal(job: &Job, id: ProcId, refused: &Refused) -> Option<Census> {
    let refusal = &refused.record;
    if refused.pool.is_some() {
        let mut all = job[id].trace.censuses.iter();
        let record = all.rfind(|it| {
            it.trigger == Trigger::Refusal && it.arrays.is_some() && it.t >= refusal.t
        })?;
        let ordinal = refusal.gpu.filter(|_| record.arrays == Some(Arrays::OnGpu));
        return Some(on_gpu(
            job,
            id,
            record,
            ordinal.or(Some(record.rows.first()?.gpu))?,
        ));
    }
    let (ordinal, allocated) = refusal.gpu.zip(refusal.allocated)?;
    let record = job[id].trace.censuses.iter().rfind(|census| {
        (census.trigger, census.site) == (Trigger::Refusal, refusal.site)
            && census.t <= refusal.t + 10 * SECOND
            // Other threads go on meanwhile.
            && bytes_on(census, ordinal).abs_diff(allocated) <= allocated / 20
    })?;
    let mut census = on_gpu(job, id, record, ordinal);
    // What has no holder goes to the running call. Far more than its step has taken is older, and
    // on the interpreter's stack, as in `sum(model(x) for x in batches)`.
    let in_one_thread = job[id].trace.steps.as_ref().is_some_and(|it| !it.threads);
    let step = refusal
        .step
        .as_ref()
        .filter(|it| it.stage == Stage::Forward);
    if let Some(size) = step
        .and_then(|it| it.size.as_ref())
        .filter(|_| in_one_thread)
    {
        let most = size.forward.saturating_mul(2).max(allocated / 2);
        let is_older = |it: &NamedHolder| {
            it.record.state == HolderState::Running && it.roles.activations > most
        };
        let older = census.holders.extract_if(.., |holder| is_older(holder));
        census.unheld.extend(older.flat_map(|holder| holder.parts));
        census.named_bytes = census.holders.iter().map(|holder| holder.bytes).sum();
    }
    Some(census)
}

/// The like tensors that take the most at a refusal, the request included.
pub(crate) fn dominant(
    trace: &Trace,
    refused: &Refused,
    census: Option<&Census>,
) -> Option<TensorGroup> {
    let mut groups = census.map_or(Vec::new(), |census| census.groups.clone());
    let request = TensorGroup::refused(trace, refused);
    // Without groups, only a request for more than all the tensors is known to take the most.
    let is_most =
        |it: &TensorGroup| !groups.is_empty() || Some(it.bytes) > refused.record.allocated;
    groups.extend(request.filter(is_most));
    kinds::label(trace, &mut groups);
    kinds::dominant(&groups)
}

/// The census that saw the most from some sites, and the latest before it that saw less.
pub(crate) fn fullest(
    job: &Job,
    id: ProcId,
    ordinal: Ordinal,
    sites: &[Option<SiteId>],
) -> Option<(Census, Option<Census>)> {
    let seen = |census: &&trace::Census| {
        let rows = census
            .rows
            .iter()
            .filter(|row| row.gpu == ordinal && sites.contains(&row.site));
        rows.map(|row| row.bytes).sum::<u64>()
    };
    let all = || {
        job[id]
            .trace
            .censuses
            .iter()
            .filter(|census| seen(census) > 0)
    };
    let record = all().max_by_key(seen)?;
    let is_before = |other: &&trace::Census| {
        (other.trigger, record.trigger) == (Trigger::Peak, Trigger::Peak)
            && other.t < record.t
            && seen(other) < seen(&record)
    };
    let before = all()
        .rfind(is_before)
        .map(|other| on_gpu(job, id, other, ordinal));
    Some((on_gpu(job, id, record, ordinal), before))
}

/// Why a census has no result, to complete "because ".
pub(crate) fn reason(problem: CensusProblem) -> &'static str {
    match problem {
        CensusProblem::Off => "GPUWATCH_CENSUS is off",
        CensusProblem::NoTensors => {
            "PyTorch's caching allocator has reported no tensor, as with backend:cudaMallocAsync, \
             and the job has no arrays of JAX or CuPy"
        }
        CensusProblem::UnknownPython => "the process runs no Python that gpuwatch knows",
        CensusProblem::UnknownPytorch => "gpuwatch does not know this version of PyTorch",
        CensusProblem::Busy => "another thread kept the GIL, or another census was running",
        CensusProblem::Budget => "the process had used up its budget of censuses",
        CensusProblem::Error => "the census failed",
    }
}

/// Why a process has no census, where the trace shows a reason. `kind` is the memory in question.
pub(crate) fn obstacle(trace: &Trace, kind: Kind) -> Option<&'static str> {
    match trace.header.census {
        None => Some("the trace is from a recorder that takes no census"),
        Some(CensusMode::Off) => Some(reason(CensusProblem::Off)),
        _ if kind == Kind::Pool => Some(reason(CensusProblem::NoTensors)),
        _ => trace.censuses.last()?.problem.map(reason),
    }
}
