//! Folds one process's records into its state. Memory follows live state, not the trace's length.

mod bounds;
mod censuses;
mod history;
mod host;
mod lists;
mod memory;
mod pools;
mod redact;
mod shared;
mod shares;
mod spans;
mod tables;
mod usage;

pub(crate) use history::{Progress, Rise, Row, RowKey, Timeline};
pub(crate) use host::{HostHistory, Level};
pub(crate) use redact::Redactor;
pub(crate) use shared::Device;
pub use shared::Shared;
pub(crate) use usage::{LARGEST_CONTEXT, Refused, Resting, Usage};

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gpuwatch_trace::results::OUT_OF_MEMORY;
use gpuwatch_trace::variables::{CUDA_VISIBLE_DEVICES, TORCHINDUCTOR_CACHE_DIR};
use gpuwatch_trace::{
    Census, Context, ContextAction, Environment, Exception, Exit, Failure, Gap, Idle, Init,
    Ordinal, Process, Record, ShareWay, SiteId, StepSize, Steps,
};

use crate::frameworks::{Sign, is_generated};
use crate::stack::StackTraits;
use crate::{Frame, MarkKind, Stack};
use tables::Numbered;

const MOST_EVENTS: usize = 64;
const MOST_FAILURES: usize = 32;

/// One process, as far as its trace has been read.
#[derive(Clone, Default)]
pub struct Trace {
    shared: Arc<Shared>,
    frames: Numbered<Arc<Frame>>,
    stacks: Numbered<Arc<Stack>>,
    records: u64,
    /// The first line, with the latest command line and every variable's latest value.
    pub(crate) header: Process,
    pub(crate) spawn_index: Option<u32>,
    pub(crate) init: Option<Init>,
    /// When `CUDA_VISIBLE_DEVICES` came to differ from what the driver read, if it still does.
    pub(crate) visible_changed_at: Option<u64>,
    pub(crate) devices: BTreeMap<Ordinal, Arc<Device>>,
    /// Boxed, as a map's node has room for eleven and most processes use one GPU.
    pub(crate) gpus: BTreeMap<Ordinal, Box<Usage>>,
    /// Pinned memory, and device memory whose GPU the driver would not name.
    pub(crate) off_gpu: Usage,
    pub(crate) pinned_peak: u64,
    /// The ways in which it has shared memory.
    pub(crate) shares: BTreeSet<ShareWay>,
    pub(crate) progress: Progress,
    pub(crate) steps: Option<Steps>,
    /// The largest step of each caller and module; the latest few.
    pub(crate) fitted: Vec<StepSize>,
    /// When the process was last seen to allocate or launch.
    pub(crate) last_work_t: u64,
    pub(crate) last_site: Option<SiteId>,
    pub(crate) idle: Option<Idle>,
    pub(crate) host: HostHistory,
    /// Calls that failed, and how far the process had come.
    pub(crate) failures: Vec<(Failure, Progress)>,
    pub(crate) gaps: BTreeMap<Gap, String>,
    /// Whether it goes on showing that it is alive, though its history has stopped.
    pub(crate) has_provisional: bool,
    pub(crate) nvml_answered: bool,
    pub(crate) reparented_at: Option<u64>,
    /// The latest, and how far the process had come.
    pub(crate) exception: Option<Box<(Exception, Progress)>>,
    pub(crate) exit: Option<Exit>,
    /// The latest few, and the largest.
    pub(crate) censuses: Vec<Census>,
    /// How many requests for one have had a line.
    pub(crate) census_answers: u64,
    /// The first and the latest events.
    pub(crate) events: Vec<Event>,
}

/// Something to mark on a timeline.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    pub t: u64,
    pub kind: MarkKind,
    pub gpu: Option<Ordinal>,
    pub bytes: Option<u64>,
    pub site: Option<SiteId>,
}

impl Trace {
    /// Starts from a trace's first line.
    pub fn new(mut header: Process, shared: &Arc<Shared>) -> Self {
        header.unix_us = header.unix_us.min(bounds::LATEST);
        header.boot_us = header.boot_us.min(bounds::LATEST);
        Self {
            shared: Arc::clone(shared),
            records: 1,
            header,
            ..Self::default()
        }
    }

    /// Who the process is.
    pub fn header(&self) -> &Process {
        &self.header
    }

    /// How many records have been taken in. Of two copies of a trace, the longer has more.
    pub fn records(&self) -> u64 {
        self.records
    }

    /// The wall clock at its last line, in microseconds since 1970.
    pub fn last_line_unix_us(&self) -> u64 {
        self.header.unix_us + self.progress.t
    }

    /// Whether the process has written its `exit` line.
    pub fn exited(&self) -> bool {
        self.exit.is_some()
    }

    /// Gives back the room kept for further records. More may still be pushed.
    pub fn pack(&mut self) {
        self.frames.pack();
        self.stacks.pack();
        let on_gpus = self.gpus.values_mut().map(|usage| &mut **usage);
        for usage in on_gpus.chain([&mut self.off_gpu]) {
            usage.rows.pack();
            usage.timeline.points.shrink_to_fit();
            usage.spans.pack();
            for peak in usage.driver_peak.iter_mut().chain(&mut usage.tensor_peak) {
                peak.sites.shrink_to_fit();
            }
        }
    }

    /// Takes in the next record. A `process` record starts another trace, and is passed over.
    pub fn push(&mut self, mut record: Record) {
        bounds::apply(&mut record);
        self.weigh_list(&mut record);
        self.records += 1;
        // A stack is written ahead of the lines that use it, which can be much older.
        if !matches!(record, Record::Frame(_) | Record::Site(_)) {
            self.progress.t = self.progress.t.max(record.time().min(bounds::LATEST));
        }
        match record {
            Record::Process(_) | Record::Heartbeat(_) | Record::Guard(_) => {}
            Record::Frame(frame) => {
                let (cache, cwd) = (
                    self.var(TORCHINDUCTOR_CACHE_DIR),
                    self.header.cwd.as_deref(),
                );
                let generated = is_generated(frame.file.as_deref().unwrap_or(""), cache, cwd);
                self.frames
                    .insert(frame.id, self.shared.frame(frame, generated));
            }
            Record::Site(site) => {
                self.stacks
                    .insert(site.id, self.shared.stack(site, &self.frames));
            }
            Record::Alloc(block) => self.block(&block, true),
            Record::Free(block) => self.block(&block, false),
            Record::Sample(sample) => self.sample(sample),
            Record::Peak(peak) => self.peak(peak),
            Record::Refusal(refusal) => self.refusal(refusal),
            Record::Census(census) => self.census(*census),
            Record::Granted(granted) => self.granted(&granted),
            Record::Fitted(fitted) => self.fitted(fitted.size),
            Record::Share(share) => self.share(&share),
            Record::Environment(environment) => self.environment(environment),
            Record::Init(init) => self.init(init),
            Record::Gpu(gpu) => {
                let (uuid, name, total_bytes, pci) = (gpu.uuid, gpu.name, gpu.total_bytes, gpu.pci);
                let device = self.shared.device(Device {
                    uuid,
                    name,
                    total_bytes,
                    pci,
                    capability: gpu.capability,
                    memory: gpu.memory,
                    mps: gpu.mps,
                });
                self.devices.insert(gpu.gpu, device);
            }
            Record::Context(context) => self.context(context),
            Record::Select(select) => {
                self.usage(Some(select.gpu)).selected = Some((select.t, select.tid));
            }
            Record::Nvml(nvml) => {
                self.nvml_answered = true;
                let pid = self.header.pid;
                self.usage(Some(nvml.gpu)).read_nvml(&nvml, pid);
            }
            Record::Failure(failure) if failure.result == OUT_OF_MEMORY => {
                self.refusal_as_failure(failure)
            }
            Record::Failure(failure) if self.failures.len() < MOST_FAILURES => {
                self.failures.push((failure, self.progress));
            }
            Record::Failure(_) => {}
            Record::Host(host) => self.host.read(host),
            Record::Resident(resident) => {
                let steps = self.steps.as_ref().map_or(0, |steps| steps.finished);
                let stacks = self.stacks.values().count();
                self.host
                    .reside(resident.bytes, self.progress, steps, stacks);
            }
            Record::Exception(exception) => {
                self.pool_refusal(&exception);
                self.exception = Some(Box::new((*exception, self.progress)));
            }
            Record::Fork(fork) => {
                if fork.child.is_none() {
                    self.event(fork.t, MarkKind::ForkFailed, None, None, fork.site);
                }
                self.host.fork(fork);
            }
            Record::Child(child) => self.host.child(child),
            Record::Reparented(_) => drop(self.reparented_at.get_or_insert(self.progress.t)),
            Record::Idle(idle) => self.went_idle(idle),
            Record::Provisional(_) => self.has_provisional = true,
            Record::Note(note) => {
                for usage in self
                    .gpus
                    .values_mut()
                    .filter(|_| note.what == Gap::HistoryStopped)
                {
                    let tensors = usage.totals.tensors.as_ref();
                    let peak = tensors.map_or(usage.totals.peak, |tensors| tensors.peak);
                    usage.peak_at_gap.get_or_insert(peak);
                }
                self.gaps.entry(note.what).or_insert(note.detail);
            }
            Record::Exit(exit) => {
                self.exit = Some(Exit {
                    t: self.progress.t,
                    ..exit
                })
            }
            Record::Resume(_) => self.exit = None,
        }
    }

    pub(crate) fn stack(&self, site: Option<SiteId>) -> Option<&Arc<Stack>> {
        self.stacks.get(&site?)
    }

    /// The library that asked the driver at a site.
    pub(crate) fn library(&self, site: Option<SiteId>) -> Option<&str> {
        self.stack(site)?.library()
    }

    /// What the stack of a site says; nothing if there is none.
    pub(crate) fn traits(&self, site: Option<SiteId>) -> StackTraits {
        self.stack(site)
            .map(|stack| stack.traits)
            .unwrap_or_default()
    }

    pub(crate) fn stacks(&self) -> impl Iterator<Item = &Arc<Stack>> {
        self.stacks.values()
    }

    /// Whether any Python frame of any stack has that sign.
    pub(crate) fn has(&self, sign: Sign) -> bool {
        self.stacks().any(|stack| stack.has(sign))
    }

    pub(crate) fn uses_torch(&self) -> bool {
        self.used().any(|(_, usage)| usage.totals.tensors.is_some())
            || self
                .stacks()
                .any(|it| it.grad.is_some() || it.has(Sign::Torch))
    }

    pub(crate) fn var(&self, name: &str) -> Option<&str> {
        self.header.env.get(name).map(String::as_str)
    }

    /// The first of some variables that is a number.
    pub(crate) fn number(&self, names: &[&str]) -> Option<u32> {
        names
            .iter()
            .find_map(|name| self.var(name)?.trim().parse().ok())
    }

    /// Whether the process was forked from one that had started the driver.
    pub(crate) fn forked_after_init(&self) -> bool {
        self.header
            .forked_from
            .as_ref()
            .is_some_and(|from| from.initialised)
    }

    /// The GPUs on which the process had a context or memory.
    pub(crate) fn used(&self) -> impl Iterator<Item = (Ordinal, &Usage)> {
        let all = self
            .gpus
            .iter()
            .map(|(&ordinal, usage)| (ordinal, &**usage));
        all.filter(|(_, usage)| usage.used())
    }

    fn usage(&mut self, gpu: Option<Ordinal>) -> &mut Usage {
        match gpu {
            Some(ordinal) => self.gpus.entry(ordinal).or_default(),
            None => &mut self.off_gpu,
        }
    }

    /// `t` is the record's own, as in a finding: another thread's later line may have come first.
    fn event(
        &mut self,
        t: u64,
        kind: MarkKind,
        gpu: Option<Ordinal>,
        bytes: Option<u64>,
        site: Option<SiteId>,
    ) {
        if self.events.len() == MOST_EVENTS {
            self.events.remove(MOST_EVENTS / 2);
        }
        self.events.push(Event {
            t: t.min(self.progress.t),
            kind,
            gpu,
            bytes,
            site,
        });
    }

    fn init(&mut self, init: Init) {
        if self.init.as_ref().is_some_and(|first| first.result == 0) {
            return;
        }
        match &init.visible_devices {
            Some(list) => self
                .header
                .env
                .insert(CUDA_VISIBLE_DEVICES.into(), list.clone()),
            None => self.header.env.remove(CUDA_VISIBLE_DEVICES),
        };
        self.init = Some(init);
    }

    /// A rank that clears its variables is still that rank, so only the GPU list can be unset.
    fn environment(&mut self, environment: Environment) {
        self.header.env.remove(CUDA_VISIBLE_DEVICES);
        self.header.env.extend(environment.env);
        self.spawn_index = environment.spawn_index.or(self.spawn_index);
        if let Some(command) = environment.command {
            self.header.command = command;
        }
        let read = self.init.as_ref().filter(|init| init.result == 0);
        let changed = read
            .is_some_and(|init| init.visible_devices.as_deref() != self.var(CUDA_VISIBLE_DEVICES));
        self.visible_changed_at =
            changed.then(|| self.visible_changed_at.unwrap_or(self.progress.t));
    }

    fn context(&mut self, mut context: Context) {
        let (gpu, site, when) = (context.gpu, context.site, self.progress);
        if let Some(uuid) = context.uuid.take() {
            let device = || {
                self.shared.device(Device {
                    uuid: Some(uuid),
                    ..Device::default()
                })
            };
            self.devices.entry(gpu).or_insert_with(device);
        }
        let t = context.t.min(when.t);
        context.t = t;
        let usage = self.usage(Some(gpu));
        let kind = match context.action {
            ContextAction::Open => {
                usage.contexts_opened += 1;
                usage.contexts_open += 1;
                usage.closed_at = None;
                usage.opening.get_or_insert_with(|| Box::new(context));
                MarkKind::Context
            }
            ContextAction::Close => {
                usage.contexts_open = usage.contexts_open.saturating_sub(1);
                usage.closed_at = (usage.contexts_open == 0).then_some(when.t);
                MarkKind::ContextClosed
            }
            ContextAction::Fail => {
                usage.index = context
                    .nvml
                    .as_ref()
                    .and_then(|nvml| nvml.index)
                    .or(usage.index);
                usage.failed_opening = Some(Box::new((context, when)));
                MarkKind::ContextFailed
            }
        };
        self.event(t, kind, Some(gpu), None, site);
    }
}
