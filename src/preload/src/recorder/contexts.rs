//! Contexts: which are open, on which GPU, and which one a call is made in.

use std::sync::atomic::Ordering::{Acquire, Release};

use gpuwatch_trace::{self as trace, ContextAction, Ordinal, Record, Select};

use super::{Call, Recorder};
use crate::driver::{self, Handle};
use crate::hash::Map;
use crate::journal::Tier;
use crate::ledger::{ContextId, Detail};
use crate::stack;
use crate::system::lock;

const MOST_SELECTIONS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub struct Context {
    pub id: ContextId,
    pub gpu: Ordinal,
    primary: bool,
}

#[derive(Default)]
struct Device {
    /// `Some` once the GPU has its `gpu` line.
    uuid: Option<Option<String>>,
    primary: Option<Context>,
    /// The handle that a retain gave, unlike those of green contexts.
    primary_handle: Handle,
    /// The retains that were seen. A reset closes the context and keeps them.
    retains: u64,
    ever_opened: bool,
    /// The fingerprints of the stacks that have made this GPU current.
    selections: Vec<u64>,
}

#[derive(Default)]
pub struct Contexts {
    devices: Map<Ordinal, Device>,
    /// A primary context has further handles: those of its green contexts.
    by_handle: Map<Handle, Context>,
    greens: Map<Handle, Ordinal>,
    /// References from `cuCtxAttach`, beyond the creator's.
    attachments: Map<ContextId, u64>,
    opened: u32,
}

impl Contexts {
    fn device(&mut self, gpu: Ordinal) -> &mut Device {
        self.devices.entry(gpu).or_default()
    }

    /// Every open context, some more than once.
    fn all(&self) -> impl Iterator<Item = Context> {
        let primaries = self.devices.values().filter_map(|device| device.primary);
        primaries.chain(self.by_handle.values().copied())
    }

    /// The context of `handle`, and whether it is new. A GPU has one primary context at a time.
    fn open(&mut self, handle: Handle, gpu: Ordinal, primary: bool) -> (Context, bool) {
        let existing = self.device(gpu).primary.filter(|_| primary);
        let context = existing.unwrap_or_else(|| {
            self.opened += 1;
            Context {
                id: ContextId::new(self.opened).unwrap_or(ContextId::MAX),
                gpu,
                primary,
            }
        });
        if primary {
            self.device(gpu).primary = Some(context);
        }
        self.by_handle.insert(handle, context);
        (context, existing.is_none())
    }

    /// False if it was closed already.
    fn close(&mut self, context: Context) -> bool {
        let before = self.by_handle.len();
        self.by_handle.retain(|_, known| *known != context);
        self.attachments.remove(&context.id);
        let primary = self
            .device(context.gpu)
            .primary
            .take_if(|primary| *primary == context);
        primary.is_some() || self.by_handle.len() < before
    }
}

impl Recorder {
    pub fn context_by_handle(&self, handle: Handle) -> Option<Context> {
        lock(&self.contexts).by_handle.get(&handle).copied()
    }

    pub fn gpu_of_green(&self, handle: Handle) -> Option<Ordinal> {
        lock(&self.contexts).greens.get(&handle).copied()
    }

    pub(super) fn has_context_on(&self, gpu: Ordinal) -> bool {
        lock(&self.contexts).all().any(|context| context.gpu == gpu)
    }

    /// The UUID of a GPU that has been described.
    pub(super) fn known_uuid(&self, gpu: Ordinal) -> Option<String> {
        lock(&self.contexts).device(gpu).uuid.clone().flatten()
    }

    /// Writes the GPU's line if it has none yet, and returns its UUID. Asks the driver.
    pub(super) fn describe(&self, gpu: Ordinal) -> Option<String> {
        if let Some(uuid) = lock(&self.contexts).device(gpu).uuid.clone() {
            return uuid;
        }
        let line = driver::describe(self.now(), gpu);
        let mut contexts = lock(&self.contexts);
        let first = |line: trace::Gpu| {
            self.journal.push(Tier::Vital, &Record::Gpu(line.clone()));
            line.uuid
        };
        contexts
            .device(gpu)
            .uuid
            .get_or_insert_with(|| first(line))
            .clone()
    }

    /// Changes the table, and empties the threads' caches of it.
    fn change_contexts<T>(&self, change: impl FnOnce(&mut Contexts) -> T) -> T {
        let mut contexts = lock(&self.contexts);
        let outcome = change(&mut contexts);
        self.launches.context_epoch.fetch_add(1, Release);
        outcome
    }
}

impl Call {
    /// The calling thread's context.
    #[inline]
    pub fn current_context(&self) -> Option<Context> {
        let handle = self.thread.contexts.current();
        self.known_context(handle)
            .or_else(|| self.infer_context(handle, true))
    }

    #[inline]
    pub fn known_context(&self, handle: Handle) -> Option<Context> {
        let epoch = self.recorder.launches.context_epoch.load(Acquire);
        self.thread.contexts.cached(epoch, handle).or_else(|| {
            let context = self.recorder.context_by_handle(handle)?;
            self.thread.contexts.cache(epoch, handle, context);
            Some(context)
        })
    }

    /// The current context's handle is not one that a hook has seen: it is a green context's, or
    /// it was opened by a private route. `used` says that the driver has just done work in it.
    #[cold]
    fn infer_context(&self, handle: Handle, used: bool) -> Option<Context> {
        if !matches!(self.status, driver::SUCCESS | driver::OUT_OF_MEMORY) {
            return None;
        }
        let gpu = driver::current_gpu()?;
        if handle == 0 {
            // With no handle to go by, any open context of the GPU is as good as another.
            let open = lock(&self.recorder.contexts)
                .all()
                .find(|context| context.gpu == gpu);
            if open.is_some() {
                return open;
            }
        }
        let active = driver::primary_is_active(gpu);
        if active != Some(true) && !(used && self.status == driver::SUCCESS) {
            return None;
        }
        // Null is no key: it would make "no context" mean this one.
        let key = if handle == 0 {
            !(gpu as Handle)
        } else {
            handle
        };
        let (context, new) =
            self.recorder
                .change_contexts(|contexts| match contexts.by_handle.get(&key) {
                    Some(&context) => (context, false),
                    None => contexts.open(key, gpu, active != Some(false)),
                });
        if new {
            self.opened(context, true);
        }
        Some(context)
    }

    fn context_line(&self, action: ContextAction, gpu: Ordinal, primary: bool) -> trace::Context {
        let (uuid, site) = (self.recorder.describe(gpu), self.rare_site());
        let (t, call, tid) = (
            self.recorder.now(),
            self.name.to_owned(),
            self.thread.label().tid,
        );
        trace::Context {
            t,
            action,
            gpu,
            uuid,
            primary,
            call,
            site,
            tid,
            ..trace::Context::default()
        }
    }

    fn opened(&self, Context { gpu, primary, .. }: Context, inferred: bool) {
        let recorder = self.recorder;
        let line = trace::Context {
            inferred,
            ..self.context_line(ContextAction::Open, gpu, primary)
        };
        let first = !std::mem::replace(&mut lock(&recorder.contexts).device(gpu).ever_opened, true);
        recorder.books().ledger.totals(gpu);
        recorder.notice_environment(None);
        recorder.write_now(
            if first { Tier::Last } else { Tier::Event },
            &Record::Context(line.clone()),
        );
        recorder.survey_soon(gpu);
        if first {
            self.guard(&line);
        }
    }

    pub fn context_created(&self, handle: Handle, gpu: Ordinal) {
        let (context, _) = self
            .recorder
            .change_contexts(|contexts| contexts.open(handle, gpu, false));
        self.opened(context, false);
    }

    /// A green context retains the primary one.
    pub fn primary_retained(&self, handle: Handle, gpu: Ordinal, green: bool) {
        let (context, new) = self.recorder.change_contexts(|contexts| {
            contexts.device(gpu).retains += 1;
            if green {
                contexts.greens.insert(handle, gpu);
            } else {
                contexts.device(gpu).primary_handle = handle;
            }
            contexts.open(handle, gpu, true)
        });
        if new {
            self.opened(context, false);
        }
    }

    pub fn context_failed(&self, gpu: Ordinal, primary: bool) {
        // Invalid value, not initialised, shutting down, no such device: the GPU was never asked.
        if matches!(self.status, 1 | 3 | 4 | 101) {
            self.succeeded();
        } else if self.recorder.budgets.failed_contexts.take() {
            let line = self.context_line(ContextAction::Fail, gpu, primary);
            self.recorder.notice_environment(None);
            let nvml = self.recorder.holders(gpu, None);
            self.recorder.write_now(
                Tier::Vital,
                &Record::Context(trace::Context {
                    result: self.status,
                    nvml,
                    ..line
                }),
            );
        }
    }

    /// The context's blocks go with it.
    pub fn context_ended(&self, context: Context) {
        let recorder = self.recorder;
        if !recorder.change_contexts(|contexts| contexts.close(context)) {
            return;
        }
        let line = self.context_line(ContextAction::Close, context.gpu, context.primary);
        let mut books = recorder.books();
        recorder.journal.push(Tier::Event, &Record::Context(line));
        books.ledger.lose(|block| block.owner == Some(context.id));
        books.sample(recorder, Tier::Event, Detail::Complete);
        drop(books);
        recorder.flush(&recorder.budgets.event_waits);
    }

    /// The driver's code is gone, and everything that it held with it.
    pub(super) fn driver_unloaded(&self) {
        self.recorder.books().ledger.lose(|_| true);
        let open: Vec<Context> = lock(&self.recorder.contexts).all().collect();
        open.into_iter()
            .for_each(|context| self.context_ended(context));
        self.recorder.change_contexts(|contexts| {
            contexts.greens.clear();
            contexts
                .devices
                .values_mut()
                .for_each(|device| device.retains = 0);
        });
        lock(&self.recorder.pools).clear();
        *lock(&self.recorder.mappings) = Default::default();
    }

    pub fn context_attached(&self, handle: Handle) {
        if let Some(context) = self.known_context(handle) {
            *lock(&self.recorder.contexts)
                .attachments
                .entry(context.id)
                .or_default() += 1;
        }
    }

    pub fn context_detached(&self, handle: Handle, context: Context) {
        let mut contexts = lock(&self.recorder.contexts);
        if let Some(count @ 1..) = contexts.attachments.get_mut(&context.id) {
            *count -= 1;
            return;
        }
        drop(contexts);
        if !context.primary || driver::primary_is_active(context.gpu) == Some(false) {
            self.thread.contexts.pop_if_current(handle);
            self.context_ended(context);
        }
    }

    pub fn green_destroyed(&self, handle: Handle, gpu: Ordinal) {
        self.recorder.change_contexts(|contexts| {
            contexts.greens.remove(&handle);
            // Its handles can be reused on another GPU. Those of its siblings are inferred again.
            let own = contexts.device(gpu).primary_handle;
            contexts
                .by_handle
                .retain(|&handle, known| !(known.primary && known.gpu == gpu) || handle == own);
        });
        self.primary_released(gpu);
    }

    pub fn primary_released(&self, gpu: Ordinal) {
        let mut contexts = lock(&self.recorder.contexts);
        let device = contexts.device(gpu);
        device.retains = device.retains.saturating_sub(1);
        let last = device.primary.filter(|_| device.retains == 0);
        drop(contexts);
        // A retain by a private route can keep it open.
        if let Some(context) = last.filter(|_| driver::primary_is_active(gpu) != Some(true)) {
            self.context_ended(context);
        }
    }

    pub fn primary_reset(&self, gpu: Ordinal) {
        let primary = lock(&self.recorder.contexts).device(gpu).primary;
        if let Some(context) = primary {
            self.context_ended(context);
        }
    }

    /// The thread has made `handle` current.
    pub fn selected(&self, handle: Handle) {
        let context = (handle != 0).then(|| {
            self.known_context(handle)
                .or_else(|| self.infer_context(handle, false))
        });
        let Some(Context { gpu, .. }) = context.flatten() else {
            return;
        };
        let label = self.thread.label();
        let (fingerprint, _) = stack::fingerprint(&label, &[]);
        let mut contexts = lock(&self.recorder.contexts);
        let selections = &mut contexts.device(gpu).selections;
        if selections.len() < MOST_SELECTIONS && !selections.contains(&fingerprint) {
            selections.push(fingerprint);
            drop(contexts);
            let select = Select {
                site: self.rare_site(),
                t: self.recorder.now(),
                gpu,
                tid: label.tid,
            };
            self.recorder
                .journal
                .push(Tier::Event, &Record::Select(select));
        }
    }
}
