//! Copies of traces without host names, user names, directories or arguments.
//!
//! The detectors read these copies, so no sentence can hold what was taken out. Runs and roles are
//! worked out first, from the originals.
//!
//! Whatever can hold text is built field by field, so a new field does not compile until it is
//! named here. Keep it if it holds only figures or a library's own words. Pass a name through
//! `names`. Drop only what no rule reads: a redacted report must have the same findings.

mod names;

use std::sync::Arc;

use foldhash::HashMap;
use gpuwatch_trace::variables::{CUDA_VISIBLE_DEVICES, GPUWATCH_RUN, PUBLIC_PREFIXES};
use gpuwatch_trace::{
    Census, CensusGroup, CensusHolder, CensusModule, CensusOptimizer, CodeLine, CodeRange, Context,
    Exception, Exit, Failure, Init, Nvml, NvmlProcess, PoolRefusal, Process, ProcessInfo, Refusal,
    Training,
};

use super::{Refused, Trace, Usage};
use crate::frameworks::holders::store;
use crate::frameworks::python::INTERRUPT;
use crate::frameworks::pytorch::Operation;
use crate::frameworks::training::state_copies;
use crate::words::file_name;
use crate::{Frame, Stack};
use names::{HIDDEN, Names, is_published, without_paths};

/// A `$type` with the `$kept` fields of `$from`, and the given values in all of its others.
macro_rules! copy {
    ($type:ident from $from:expr; $($kept:ident),*; $($field:ident: $value:expr,)*) => {{
        #[allow(clippy::redundant_field_names)]
        $type { $($kept: $from.$kept.clone(),)* $($field: $value,)* }
    }};
}

#[derive(Default)]
pub(crate) struct Redactor {
    hosts: HashMap<String, String>,
    names: Names,
    /// By the address of the original, so that what was shared stays shared.
    stacks: HashMap<usize, Arc<Stack>>,
    frames: HashMap<usize, Arc<Frame>>,
}

impl Redactor {
    /// Hosts, and files of one name, are numbered in the order of `traces`.
    pub fn new<'a>(traces: impl Iterator<Item = &'a Trace> + Clone) -> Self {
        let mut redactor = Self::default();
        for Process { host, user, .. } in traces.clone().map(Trace::header) {
            if let Some(host) = host {
                let alias = format!("host-{}", redactor.hosts.len() + 1);
                redactor.hosts.entry(host.clone()).or_insert(alias);
            }
            let short = host.as_deref().and_then(|host| host.split('.').next());
            let own = [host.as_deref(), short, user.as_deref()].into_iter();
            own.flatten()
                .for_each(|name| redactor.names.add_private(name));
        }
        for stack in traces.flat_map(Trace::stacks) {
            redactor.stack(stack);
        }
        redactor
    }

    pub fn trace(&mut self, trace: &Trace) -> Trace {
        let init = |init: &Init| copy!(Init from init; t, result, site, visible_devices, driver_version, device_count;);
        let failure = |(failure, when): &(Failure, _)| {
            let failure = copy!(Failure from failure; t, call, result, site, gpu;);
            (failure, *when)
        };
        let exit = |exit: &Exit| copy!(Exit from exit; t, how, status;);
        let gap = |(&gap, detail): (_, &String)| (gap, self.names.sentence(detail));
        copy! {
            Trace from trace;
            shared, records, spawn_index, visible_changed_at, devices, pinned_peak, shares,
            progress, last_work_t, last_site, idle, host, nvml_answered, reparented_at,
            events, has_provisional, census_answers, steps, fitted;
            censuses: trace.censuses.iter().map(|census| self.census(census)).collect(),
            header: self.header(&trace.header),
            init: trace.init.as_ref().map(init),
            exception: trace.exception.as_deref().map(|(it, when)| (self.exception(it), *when).into()),
            exit: trace.exit.as_ref().map(exit),
            failures: trace.failures.iter().map(failure).collect(),
            gaps: trace.gaps.iter().map(gap).collect(),
            gpus: trace.gpus.iter().map(|(&gpu, usage)| (gpu, self.usage(usage).into())).collect(),
            off_gpu: self.usage(&trace.off_gpu),
            stacks: trace.stacks.map(|stack| self.stack(stack)),
            frames: Default::default(),
        }
    }

    fn exception(&self, exception: &Exception) -> Exception {
        let refusal = |refusal: &PoolRefusal| {
            copy! {
                PoolRefusal from refusal; pool, bytes, rounded, limit_bytes, used_bytes, gpu;
                nvml: self.nvml(&refusal.nvml),
            }
        };
        let name = &exception.name;
        copy! {
            Exception from exception; t, site, exit_status;
            name: if name == INTERRUPT { name.clone() } else { self.names.identifier(name) },
            refusal: exception.refusal.as_ref().map(refusal),
        }
    }

    fn usage(&self, usage: &Usage) -> Usage {
        let context = |context: &Context| {
            copy! {
                Context from context;
                t, action, gpu, uuid, primary, call, inferred, result, site, tid;
                nvml: self.nvml(&context.nvml),
            }
        };
        let refused = |refused: &Refused| {
            let record = copy! {
                Refusal from refused.record;
                t, gpu, kind, call, bytes, site, main_site, tid, free_bytes, total_bytes,
                allocated, reserved, pool_reserved, skipped, backing, step, tensor;
                nvml: self.nvml(&refused.record.nvml),
            };
            copy! {
                Refused from refused; tensor_bytes, when, totals, rows, pool, driver_refused, steps;
                record: record.into(),
            }
        };
        let failed = usage.failed_opening.as_deref();
        copy! {
            Usage from usage;
            totals, rows, timeline, contexts_opened, contexts_open, closed_at, context_cost, index,
            spans, selected, active_samples, loop_frees, last_work, exports, imports_in_context,
            hold_tensors, reserved, driver_peak, tensor_peak, refusal_count, peak_at_gap, resting;
            opening: usage.opening.as_deref().map(context).map(Box::new),
            failed_opening: failed.map(|(failed, when)| Box::new((context(failed), *when))),
            refusals: usage.refusals.iter().map(refused).collect(),
        }
    }

    fn census(&self, census: &Census) -> Census {
        let names = &self.names;
        let step = |step: &String| names.step(step);
        let line = |line: &CodeLine| self.line(line);
        let holder = |holder: &CensusHolder| {
            let mut public = copy! {
                CensusHolder from holder; through, state, models, scalar, direct, sliced;
                path: holder.path.iter().map(step).collect(),
                stores: holder.stores.iter().map(line).collect(),
                package: holder.package.as_ref().map(line),
                backward: holder.backward.as_ref().map(line),
                cycle: holder.cycle.iter().map(step).collect(),
                link: holder.link.as_ref().map(step),
            };
            // A framework's own store is known by its function and its variable.
            if let (Some(_), Some(own), Some(shown)) =
                (store(holder), &holder.package, &mut public.package)
            {
                shown.function.clone_from(&own.function);
                public.path[0].clone_from(&holder.path[0]);
            }
            public
        };
        let range = |range: &CodeRange| copy!(CodeRange from range; first, last; file: names.file(&range.file),);
        let module = |module: &CensusModule| {
            copy! {
                CensusModule from module; parent, called_at, count, frozen, sharded, reduces, copy_of;
                path: module.path.iter().map(step).collect(),
                forwards: module.forwards.iter().map(range).collect(),
            }
        };
        // The user's own autograd functions have nodes that are named after them.
        let node = |name: &str| match names.identifier(name) {
            public if Operation::of(&public) == Operation::of(name) => public,
            _ => name.to_owned(),
        };
        let group = |group: &CensusGroup| {
            copy! {
                CensusGroup from group; gpu, role, shape, dtype, frozen, count, bytes;
                saved_by: group.saved_by.as_deref().map(node),
                made_by: group.made_by.as_deref().map(node),
            }
        };
        let optimizer = |optimizer: &CensusOptimizer| {
            copy! {
                CensusOptimizer from optimizer; weights, state;
                name: names.hide(&optimizer.name, state_copies(&optimizer.name) > 0),
            }
        };
        let training = |training: &Training| {
            copy! {
                Training from training; input, single_weights, halvable, has_halves, batch_statistics, idle_checkpointing,
                activation_checkpointing;
                optimizers: training.optimizers.iter().map(optimizer).collect(),
            }
        };
        copy! {
            Census from census;
            t, trigger, site, arrays, problem, complete, variables_complete, pause_us, objects, rows,
            forward;
            detail: census.detail.as_deref().map(|detail| names.sentence(detail)),
            holders: census.holders.iter().map(holder).collect(),
            groups: census.groups.iter().map(group).collect(),
            training: census.training.as_ref().map(training),
            modules: census.modules.iter().map(module).collect(),
        }
    }

    fn line(&self, line: &CodeLine) -> CodeLine {
        copy! {
            CodeLine from line; line;
            file: self.names.file(&line.file),
            function: self.function(&line.function, &line.file),
        }
    }

    fn function(&self, function: &str, file: &str) -> String {
        match is_published(file) {
            true => function.to_owned(),
            false => self.names.identifier(function),
        }
    }

    fn nvml(&self, nvml: &Option<Nvml>) -> Option<Nvml> {
        let nvml = nvml.as_ref()?;
        let entry = |entry: &NvmlProcess| {
            copy! {
                NvmlProcess from entry; pid, bytes, compute, graphics, mps;
                local: entry.local.as_ref().map(|local| self.other_process(local)),
            }
        };
        Some(copy! {
            Nvml from nvml; t, gpu, index, total_bytes, reserved_bytes, free_bytes, held_bytes;
            processes: nvml.processes.as_ref().map(|list| list.iter().map(entry).collect()),
        })
    }

    fn header(&self, header: &Process) -> Process {
        let value = |name: &str, value: &String| {
            let numeric =
                name != GPUWATCH_RUN && !name.ends_with("_ID") && value.parse::<i64>().is_ok();
            // The name of a MIG instance can have slashes.
            if numeric || name == CUDA_VISIBLE_DEVICES {
                value.clone()
            } else if PUBLIC_PREFIXES.iter().any(|start| name.starts_with(start)) {
                without_paths(value)
            } else {
                HIDDEN.to_owned()
            }
        };
        let variable = |(name, text): (&String, _)| (name.clone(), value(name, text));
        copy! {
            Process from header;
            format, version, commit, id, unix_us, boot_us, boot_id, pid_ns, pid, start_ticks,
            session, rank, python, forked_from, heartbeat_ms, census, has_parents_command;
            host: header.host.as_ref().and_then(|host| self.hosts.get(host).cloned()),
            ancestors: header.ancestors.iter().map(|above| self.other_process(above)).collect(),
            exe: header.exe.as_deref().map(|exe| self.names.hide(file_name(exe), false)),
            name: header.name.as_deref().map(|name| self.names.thread(name)),
            command: names::command(&header.command),
            env: header.env.iter().map(variable).collect(),
            uid: None,
            user: None,
            cwd: None,
            command_shape: None,
        }
    }

    fn other_process(&self, process: &ProcessInfo) -> ProcessInfo {
        copy! {
            ProcessInfo from process; pid, start_ticks, parent, preloaded;
            name: process.name.as_deref().map(|name| self.names.thread(name)),
            command: names::command(&process.command),
        }
    }

    fn stack(&mut self, stack: &Arc<Stack>) -> Arc<Stack> {
        let key = Arc::as_ptr(stack).addr();
        if !self.stacks.contains_key(&key) {
            // A library that has no name for people goes by its file's.
            let is_file = |name| stack.native.iter().any(|it| file_name(it.path()) == name);
            let library = (stack.library()).map(|name| self.names.hide(name, !is_file(name)));
            let copy = copy! {
                Stack from stack; main_thread, grad, truncated, traits;
                python: stack.python.iter().map(|frame| self.frame(frame)).collect(),
                native: stack.native.iter().map(|frame| self.frame(frame)).collect(),
                thread: stack.thread.as_deref().map(|thread| self.names.thread(thread)),
                library: library,
            };
            self.stacks.insert(key, Arc::new(copy));
        }
        Arc::clone(&self.stacks[&key])
    }

    fn frame(&mut self, frame: &Arc<Frame>) -> Arc<Frame> {
        let key = Arc::as_ptr(frame).addr();
        if !self.frames.contains_key(&key) {
            let copy = copy! {
                Frame from frame; line, offset, owner, signs, operator;
                function: frame.function.as_deref().map(|name| self.function(name, frame.path())),
                file: frame.file.as_deref().map(|file| self.names.file(file)),
                library: frame.library.as_deref().map(|file| self.names.file(file)),
            };
            self.frames.insert(key, Arc::new(copy));
        }
        Arc::clone(&self.frames[&key])
    }
}
