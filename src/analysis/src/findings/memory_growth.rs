//! `memory-growth`: a call site grows step after step.

use gpuwatch_trace::Kind;

use super::prelude::*;
use crate::Trace;
use crate::fold::Usage;
use crate::memory::growth::{self, Growing, Growth, LEAST_GAIN, Shape};
use crate::memory::holders::is_segment;
use crate::memory::{census, refusals};
use crate::remedies::code::uses_torch;
use crate::remedies::growth::{advice, gain, span};
use crate::remedies::holder;
use crate::words::duration;

pub(super) struct Leak<'a> {
    pub id: ProcId,
    /// `None` for pinned memory.
    pub gpu: Option<GpuId>,
    /// Never without rows.
    growing: Growing<'a>,
    has_census: bool,
    ran_out: bool,
    /// Whether it looks like a key-value cache, or like the loading of data that went well.
    by_design: bool,
    pub is_told: bool,
}

impl<'a> Leak<'a> {
    fn lead(&self) -> &Growth<'a> {
        self.growing.lead().unwrap_or(&self.growing.rows[0])
    }

    /// Bytes in each second, if the leak has lasted long enough to say what a minute brings.
    fn rate(&self, scope: Scope) -> Option<f64> {
        let lasted = self.lead().until.t - self.lead().from.t;
        let size = self.gpu.and_then(|gpu| scope.gpus[gpu].device.total_bytes);
        let can_last = |rate: &f64| size.is_none_or(|size| rate * 60.0 <= size as f64);
        let rate = self
            .growing
            .rate()
            .filter(|_| lasted >= SECOND && !self.lead().pace.jumps);
        rate.filter(|rate| lasted >= 60 * SECOND || can_last(rate))
    }
}

impl Occurrence for Leak<'_> {
    fn subject(&self, _: Scope) -> Subject {
        let severity = if self.by_design {
            Severity::Note
        } else {
            Severity::Warning
        };
        Subject::new(severity, [self.id], self.gpu)
    }

    fn mistake(&self, _: Scope) -> impl Ord {
        (
            self.by_design,
            self.is_told,
            self.lead().key.0,
            line_of(self.lead().stack),
        )
    }

    fn place(&self, scope: Scope) -> impl Ord {
        (scope[self.id].node, self.gpu)
    }
}

pub(super) fn detect<'a>(scope: Scope<'_, 'a>) -> Vec<Leak<'a>> {
    let mut leaks = Vec::new();
    for (id, proc) in scope.procs() {
        let gpus = proc
            .trace
            .used()
            .map(|(ordinal, usage)| (Some(ordinal), usage));
        for (ordinal, usage) in gpus.chain([(None, &proc.trace.off_gpu)]) {
            let gpu = ordinal.map(|ordinal| proc.gpus[&ordinal]);
            let fatal = refusals::principal(proc, usage).filter(|(_, end)| !end.got_past());
            let ran_out = fatal.is_some();
            let census = fatal.and_then(|(refused, _)| census::at_refusal(&scope, id, refused));
            let mut growing = match fatal {
                Some((refused, _)) => {
                    Growing::at_refusal(proc.trace, usage, refused, census.as_ref())
                }
                None => Growing::at_end(proc.trace, usage),
            };
            if growing.gained() < LEAST_GAIN {
                continue;
            }
            let fullest = ordinal
                .filter(|_| census.is_none())
                .and_then(|ordinal| census::fullest(&scope, id, ordinal, &growing.tensor_sites()));
            if let Some((fullest, before)) = &fullest {
                growing.ask(proc.trace, fullest, before.as_ref());
            }
            let finished = proc.end == End::Exited && !proc.exited_badly();
            let is_meant =
                |one: &&Growth| one.is_key_value_cache() || one.shape == Shape::Filling && finished;
            let unmeant = growing.rows.iter().filter(|one| !is_meant(one));
            let by_design = !ran_out && unmeant.map(|one| one.gained).sum::<u64>() < LEAST_GAIN;
            leaks.push(Leak {
                id,
                gpu,
                has_census: census.is_some() || fullest.is_some(),
                by_design: by_design && growing.lead().is_some_and(|lead| is_meant(&lead)),
                growing,
                ran_out,
                is_told: false,
            });
        }
    }
    leaks
}

/// The most that a process needed. Tensors can grow into their allocator's unused cache.
fn needed(trace: &Trace, usage: &Usage, growing: Kind) -> u64 {
    let Some(tensors) = usage
        .totals
        .tensors
        .as_ref()
        .filter(|_| growing == Kind::Tensor)
    else {
        return usage.totals.peak;
    };
    let rows = usage.rows.iter();
    let libraries = rows.filter(|&(&key, _)| key.0.is_device() && !is_segment(trace, usage, key));
    let own = libraries.fold(tensors.peak, |sum, (_, row)| sum.saturating_add(row.peak));
    own.min(usage.totals.peak.max(tensors.peak))
}

/// What is left of a GPU, going by every traced process that was on it at the leak's last line.
fn room(scope: Scope, leak: &Leak) -> Option<u64> {
    let gpu = &scope.gpus[leak.gpu?];
    let now = scope[leak.id].first() + leak.lead().until.t;
    let is_alive = |id: ProcId| (scope[id].first()..=scope[id].last_known()).contains(&now);
    let present = gpu
        .users
        .between(now, now)
        .into_iter()
        .filter(|user| is_alive(user.0));
    let held = present.map(|(id, ordinal)| {
        let usage = &scope[id].trace.gpus[&ordinal];
        let own = if id == leak.id {
            needed(scope[id].trace, usage, leak.lead().key.0)
        } else {
            usage.timeline.live_at(now - scope[id].first())
        };
        own + usage.context_bytes().unwrap_or(0)
    });
    let imports = leak
        .growing
        .rows
        .iter()
        .filter(|growth| growth.key.0 == Kind::Imported);
    let taken = u64::max(held.sum(), imports.map(|growth| growth.gained).sum());
    let room = gpu.device.total_bytes?.saturating_sub(taken);
    match gpu.device.memory {
        gpuwatch_trace::GpuMemory::Shared => {
            let host = scope[leak.id].trace.host.at_last_level.as_ref()?;
            Some(room.min(host.memory_available_bytes?))
        }
        _ => Some(room),
    }
}

pub(super) fn describe(scope: Scope, hits: &[&Leak], subject: &Subject, finding: &mut Finding) {
    let leak = hits
        .iter()
        .max_by_key(|leak| leak.growing.gained())
        .unwrap_or(&hits[0]);
    let (lead, pace, gained) = (leak.lead(), leak.growing.pace(), leak.growing.gained());
    let kind = lead.key.0;
    let what = match kind {
        Kind::Imported => " of imports",
        Kind::Pinned => " of pinned host memory",
        _ => "",
    };
    let place = match subject.gpus.is_empty() {
        true => String::new(),
        false => format!(" on {}", subject.place(scope)),
    };
    let (who, each) = (subject.who(scope), agree(subject.procs.len(), "", "each "));
    finding.summary = match gain(&leak.growing) {
        Some((size, per)) => {
            let gains = agree(subject.procs.len(), "gains", "gain");
            format!("{who} {each}{gains} about {size}{what} {per}{place}")
        }
        None => format!("{who} {each}gained about {}{what}{place}", bytes(gained)),
    };
    let keeper = leak.growing.keeper.as_ref();
    if let Some(keeper) = keeper {
        finding.summary += &format!(", which {} keeps", holder::phrase(keeper));
    }
    finding.locate(scope, leak.id, lead.stack, lead.from.t);
    finding.bytes = Some(hits.iter().map(|hit| hit.growing.gained()).sum());
    finding.is_told = leak.is_told;

    let per_minute = leak.rate(scope).map(|rate| (rate * 60.0) as u64);
    let speed = per_minute.map_or(String::new(), |rate| {
        format!(", about {} a minute", bytes(rate))
    });
    let whose = match hits.len() {
        1 => String::new(),
        _ => format!(" in {}", scope.name(leak.id)),
    };
    finding.say(
        Label::Cost,
        format!("{}{whose}{}{speed}", bytes(gained), span(pace)),
    );
    // Managed memory moves to the host when the GPU is full.
    let room = room(scope, leak).filter(|_| !leak.ran_out && kind != Kind::Managed);
    // Ranks that leak onto one GPU fill it together.
    let beside = || hits.iter().filter(|hit| hit.gpu == leak.gpu);
    let joint_step: Option<u64> = beside().map(|hit| hit.growing.pace().per_step).sum();
    let joint_rate: Option<f64> = beside().map(|hit| hit.rate(scope)).sum();
    let steps_left = room.zip(joint_step).map(|(room, step)| room / step.max(1));
    let is_full = steps_left == Some(0);
    let steps_left = steps_left.filter(|_| !is_full);
    let seconds_left = room.zip(joint_rate).map(|(room, rate)| room as f64 / rate);
    let seconds_left = seconds_left.filter(|_| !is_full);
    if let Some(gpu) = leak.gpu.map(|gpu| scope.gpu_name(gpu)) {
        let time = seconds_left.map(|seconds| format!(" ({})", duration((seconds * 1e6) as u64)));
        if let Some(steps) = steps_left {
            let (steps, time) = (count(steps as usize, "more step"), time.unwrap_or_default());
            let next = format!("if this goes on, {gpu} is full in about {steps}{time}");
            finding.say(Label::Next, next);
        } else if is_full {
            finding.say(Label::Next, format!("{gpu} has no room for another step"));
        }
    }
    let lines = growth::lines(&leak.growing.rows);
    let others = lines.iter().skip(1).take(2);
    for line in others.filter(|line| line.bytes >= gained / 10) {
        let text = format!("{} of that is from another line", bytes(line.bytes));
        finding.say_at(Label::Also, text, scope.site(leak.id, line.stack.as_ref()));
    }
    finding.held_by(keeper.cloned());
    finding.explain(advice(lead, keeper, leak.ran_out));
    finding.fix.id = "free-holder";
    (finding.fix.saves_bytes, finding.fix.at_least) =
        (Some(gained).filter(|_| !leak.by_design), leak.ran_out);
    let is_pytorchs = kind == Kind::Tensor || kind == Kind::Pool && uses_torch(&scope[leak.id]);
    if is_pytorchs && !leak.has_census {
        let note = match census::obstacle(scope[leak.id].trace, kind) {
            Some(reason) if kind == Kind::Pool => format!("gpuwatch could not look at what keeps it, because {reason}"),
            _ => "to name what keeps it, run gpuwatch census while the job runs, or run it again with GPUWATCH_CENSUS=peaks".into(),
        };
        finding.say(Label::Note, note);
    }
    finding.list_sites(&lines);
    finding.facts(json!({
        "kind": kind,
        "steps": pace.steps,
        "bytes_per_step": pace.per_step,
        "bytes_per_minute": per_minute,
        "steps_until_full": steps_left,
        "seconds_until_full": seconds_left.map(|seconds| seconds.round() as u64),
    }));
}
