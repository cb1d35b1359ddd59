//! Finds the rows that gain memory step after step.
//!
//! A census knows the step in which each tensor was made, and so decides where there is one.
//! Without one, a row must gain steadily: from step to step where the recorder counts steps, and
//! otherwise in the rhythm of a loop.

mod communicators;
mod gathered;
mod steps;
mod total;

pub(crate) use steps::Pace;
pub(crate) use total::Growing;

use std::sync::Arc;

use gpuwatch_trace::{Kind, ShareWay};

use crate::fold::{Progress, Rise, Row, RowKey, Usage};
use crate::frameworks::Sign;
use crate::memory::holders::{Line, by_line, is_segment};
use crate::stack::StackTraits;
use crate::words::MIB;
use crate::{Holder, Stack, Trace};

/// A smaller gain, such as a list of losses, is not worth a word.
pub(crate) const LEAST_GAIN: u64 = 16 * MIB;
/// Fewer steps than this show no trend.
const LEAST_STEPS: u64 = 8;
/// Allocations this far apart are paced by something: they are not one burst of set-up.
const PACE_US: u64 = 2000;
/// More layers, or buffers, than a program is likely to set up in one loop.
const MANY: u64 = 64;
/// A row that has allocated in this many counted steps is judged by those alone.
const COUNTED_STEPS: u64 = 4;
/// A row has levelled off if its last quarter gained less than this share of an earlier one.
const LEVELLED: f64 = 0.6;
/// A row has stopped if the job went on for this share of the time in which it grew.
const STOPPED: f64 = 0.18;

/// What the trace shows of the loop in which a row grows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Shape {
    /// Each step trains a model.
    Training,
    /// Each step runs a model, and no backward pass follows.
    Inference,
    /// No model is seen to run, so the loop may as well be loading data or building one.
    Plain,
    /// The loop does nothing on the GPU but make the tensors that it keeps.
    Filling,
    /// Nothing piles up: blocks are freed, and replaced with larger ones.
    Lengthening,
    /// Each step makes an NCCL communicator, and keeps it.
    Communicators,
}

/// A row that grows.
pub(crate) struct Growth<'a> {
    pub key: RowKey,
    pub stack: Option<&'a Arc<Stack>>,
    pub shape: Shape,
    pub gained: u64,
    pub pace: Pace,
    pub from: Progress,
    pub until: Progress,
    /// Bytes in each second, over the later half of that time.
    pub rate: Option<f64>,
}

impl Growth<'_> {
    /// Whether a model that is not being trained replaces its state with a longer one.
    pub fn is_key_value_cache(&self) -> bool {
        let stack = self.stack.filter(|stack| stack.grad == Some(false));
        self.shape == Shape::Lengthening && stack.is_some_and(|s| s.traits.module_call.is_some())
    }
}

/// What each of the user's lines gained.
pub(crate) fn lines(growths: &[Growth]) -> Vec<Line> {
    let holder = |growth: &Growth| Holder {
        kind: growth.key.0,
        bytes: growth.gained,
        stack: growth.stack.cloned(),
    };
    by_line(&growths.iter().map(holder).collect::<Vec<_>>())
}

/// The place of the largest row of the line that gained the most.
fn leading(growths: &[Growth]) -> usize {
    let top = lines(growths)
        .into_iter()
        .next()
        .and_then(|line| line.stack);
    let is_top = |growth: &Growth| growth.stack == top.as_ref();
    growths.iter().position(is_top).unwrap_or(0)
}

/// A row's peak when it had made so many allocations.
fn peak_at(rises: &[Rise], allocations: f64) -> f64 {
    let after = rises.partition_point(|rise| rise.allocations as f64 <= allocations);
    match (rises.get(after.wrapping_sub(1)), rises.get(after)) {
        (Some(a), Some(b)) => {
            let part =
                (allocations - a.allocations as f64) / (b.allocations - a.allocations) as f64;
            a.peak as f64 + part * (b.peak - a.peak) as f64
        }
        (a, b) => a.or(b).map_or(0.0, |rise| rise.peak as f64),
    }
}

/// What a row has gained, if it keeps what it gains and has not levelled off.
fn steady_gain(row: &Row) -> Option<u64> {
    let [first, .., previous, last] = &*row.rises else {
        return None;
    };
    let span = row.allocations - first.allocations;
    if row.allocations < LEAST_STEPS
        || span < LEAST_STEPS / 2
        || row.floor <= first.peak / 2
        || row.floor < previous.peak / 2
    {
        return None;
    }
    let quarter = |n: f64| first.allocations as f64 + span as f64 * n / 4.0;
    let at = |n| peak_at(&row.rises, quarter(n));
    let (middle, late) = ((at(3.0) - at(1.0)) / 2.0, at(4.0) - at(3.0));
    let recent = row
        .rises
        .iter()
        .filter(|rise| rise.allocations as f64 >= quarter(2.0))
        .count();
    // A jump or two is a change of shape, not a trend.
    let enough = if row.rises.len() as u64 * 2 > span || middle * 4.0 > late {
        2
    } else {
        5
    };
    if late <= 0.0 || late < LEVELLED * middle || recent < enough {
        return None;
    }
    let before_first = (last.peak - first.peak) as f64 / span as f64 * first.allocations as f64;
    Some(last.peak - first.peak + first.peak.min(before_first as u64))
}

/// Whether the process went on for long after the row stopped, as it does after set-up.
fn stopped_long_ago(row: &Row, from: Progress, until: Progress, now: Progress) -> bool {
    let far = |after: u64, during: u64| {
        after as f64 > during as f64 * (STOPPED + 2.0 / row.allocations as f64) + 4.0
    };
    // Launches show only in samples, so those of the row's last steps may show after it stopped.
    let counted = row
        .rises
        .iter()
        .find(|rise| rise.when.launches == until.launches);
    let counted = counted.map_or(row.allocations, |rise| rise.allocations);
    let each = (until.launches - from.launches) as f64 / counted.max(1) as f64;
    let launches = until
        .launches
        .saturating_add((each * (row.allocations - counted) as f64) as u64);
    far(
        now.allocations.saturating_sub(row.last_active),
        row.last_active.saturating_sub(from.allocations),
    ) || far(now.launches.saturating_sub(launches), launches)
}

fn is_slow(rises: &[Rise]) -> bool {
    let slow = rises.windows(2).filter(|pair| {
        pair[1].when.t - pair[0].when.t
            >= PACE_US.saturating_mul(pair[1].allocations - pair[0].allocations)
    });
    slow.count() * 4 >= (rises.len() - 1) * 3
}

fn is_paced(rises: &[Rise]) -> bool {
    let launching = rises
        .windows(2)
        .filter(|pair| pair[1].when.launches > pair[0].when.launches);
    launching.count() >= 2 || is_slow(rises)
}

/// Whether a row is the gradient that `backward()` starts from, which is made once in each call.
pub(crate) fn counts_backward_calls(trace: &Trace, key: RowKey) -> bool {
    let innermost = trace.stack(key.1).and_then(|stack| stack.python.first());
    matches!(key.0, Kind::Tensor | Kind::Pool)
        && innermost.is_some_and(|f| f.is(Sign::FirstGradient))
}

/// A row that has gained steadily, among the other rows of its GPU.
struct GrowingRow<'a> {
    trace: &'a Trace,
    usage: &'a Usage,
    key: RowKey,
    row: &'a Row,
    from: Progress,
    until: Progress,
}

/// The rows that have held memory, but for the segments that tensors are cut from.
fn rows<'a>(trace: &'a Trace, usage: &'a Usage) -> impl Iterator<Item = (RowKey, &'a Row)> {
    let all = usage.rows.iter().map(|(&key, row)| (key, row));
    all.filter(move |&(key, row)| !row.rises.is_empty() && !is_segment(trace, usage, key))
}

fn runs_model(traits: &StackTraits) -> bool {
    traits.module_call.is_some() && !traits.building
}

/// One forward pass, or the building of one model, also repeats a line for each layer.
fn is_layered(r: &StackTraits) -> bool {
    r.module_call.is_some() || r.building || r.deserialiser || r.backward || r.importing
}

impl<'a> GrowingRow<'a> {
    fn rows(&self) -> impl Iterator<Item = (RowKey, &'a Row)> {
        rows(self.trace, self.usage)
    }

    fn reads(&self, key: RowKey, test: impl Fn(&StackTraits) -> bool) -> bool {
        test(&self.trace.traits(key.1))
    }

    /// Past the recorder's rate budget a call goes on in a second row, with no native frames.
    fn same_call(&self, a: RowKey, b: RowKey) -> bool {
        let stacks = self.trace.stack(a.1).zip(self.trace.stack(b.1));
        let twins = stacks.is_some_and(|(a, b)| {
            a.native.is_empty() != b.native.is_empty()
                && !a.python.is_empty()
                && a.python == b.python
        });
        a == b || a.0 == b.0 && twins
    }

    /// A figure, summed over the rows of one call.
    fn of_call(&self, key: RowKey, figure: impl Fn(&Row) -> u64) -> u64 {
        let own = self.rows().filter(|&(other, _)| self.same_call(key, other));
        own.fold(0, |sum, (_, row)| sum.saturating_add(figure(row)))
    }

    /// The rows that allocated again and again while this one grew. It may be one of them.
    fn alongside(&self) -> impl Iterator<Item = (RowKey, &'a Row)> {
        let length = self.until.allocations - self.from.allocations;
        let halfway = self.from.allocations + length / 2;
        let earliest = self.from.allocations.saturating_sub(length / 4 + 16);
        self.rows().filter(move |(_, row)| {
            row.allocations >= LEAST_STEPS
                && row.last_active >= halfway
                && (earliest..=halfway).contains(&row.rises[0].when.allocations)
        })
    }

    /// Those of them that are other lines of the loop itself, and not of a model's layers.
    fn in_step(&self) -> impl Iterator<Item = (RowKey, &'a Row)> {
        let other = |key| !self.same_call(self.key, key) && !self.reads(key, is_layered);
        self.alongside().filter(move |&(key, _)| other(key))
    }

    /// The blocks of the rows that had stopped rising when this one began, such as a model's.
    fn settled_blocks(&self) -> u64 {
        let before = |rise: &Rise| rise.when.allocations <= self.from.allocations;
        let settled = self
            .rows()
            .filter(|(_, row)| row.rises.last().is_some_and(before));
        settled.fold(0, |sum, (_, row)| sum.saturating_add(row.most_blocks))
    }

    /// Whether the row is like a communication library's: shareable blocks, many at a time.
    fn makes_connections(&self) -> bool {
        let shareable = match self.key.0 {
            Kind::Imported => {
                self.trace.shares.contains(&ShareWay::ImportHandle)
                    && !self.trace.shares.contains(&ShareWay::OpenIpc)
            }
            kind => kind == Kind::Virtual,
        };
        communicators::is_nccl(self.trace, self.key)
            || shareable && self.row.allocations / LEAST_STEPS >= self.row.bursts()
    }

    /// Whether such a row goes on for longer than connecting to each peer takes.
    fn outlasts_connecting(&self, refused: bool) -> bool {
        // On a real GPU each of NCCL's blocks takes milliseconds, so its pace says nothing.
        let loops = || {
            is_slow(&self.row.rises)
                || refused && self.row.allocations >= MANY
                || self
                    .in_step()
                    .any(|(_, row)| row.replaces_blocks() && self.usage.totals.launches == 0)
        };
        self.row.bursts() >= LEAST_STEPS.max(communicators::most_connections(self.trace) + 1)
            || !communicators::is_nccl(self.trace, self.key) && loops()
    }

    /// Whether the row grows with the turns of a loop, and not within one pass or one set-up.
    fn repeats(&self, refused: bool) -> bool {
        let (key, row) = (self.key, self.row);
        if self.makes_connections() {
            return self.outlasts_connecting(refused);
        }
        // With little carried from one step to the next, it is a larger step.
        let carries = row.kept >= row.peak / 4 || row.replaces_blocks();
        if row.steps >= COUNTED_STEPS {
            // What earlier steps emptied again and again is a buffer, and not a leak.
            return carries
                && row.drained_at
                    <= row.allocations / 3 + row.allocations / 3 * u64::from(refused);
        }
        // An optimizer makes a tensor for each weight, and a few passes make a larger step.
        let stack = self.trace.stack(key.1);
        if stack.is_some_and(|it| it.has(Sign::Optimizer) && it.traits.module_call.is_none())
            || self.is_counted() && self.reads(key, runs_model)
        {
            return false;
        }
        // A pass through distinct layers cannot have more turns than the model has tensors.
        let one_pass = self.settled_blocks().saturating_mul(2);
        // Layers can also be called one by one, or written as plain operators, outside any module.
        let grad = stack.and_then(|stack| stack.grad);
        if grad == Some(true)
            && self.rows().all(|(_, other)| other.backward_frees == 0)
            && self
                .alongside()
                .all(|(_, other)| other.allocations <= one_pass)
        {
            return false;
        }
        // A row that earlier steps emptied is only part of the way through a larger step.
        let undrained = row.allocations - row.drained_at;
        let most = row.allocations / 3 * 2;
        if self.reads(key, is_layered) {
            let many_passes = undrained > one_pass.max(MANY / 4);
            return self.in_step().next().is_some() && (undrained >= most || many_passes)
                || self.reads(key, runs_model) && many_passes;
        }
        // A helper that all of a step's buffers come from frees as it goes.
        let recycles = key.0.is_device()
            && self.usage.loop_frees >= LEAST_STEPS
            && row.most_blocks <= most
            && !row.replaces_blocks();
        undrained >= most.min(MANY)
            && (self.has_temporaries()
                || recycles
                || is_paced(&row.rises)
                || key.0 == Kind::Imported && row.allocations >= MANY / 4
                || refused && row.allocations >= MANY)
    }

    fn has_temporaries(&self) -> bool {
        self.in_step().any(|(_, row)| steady_gain(row).is_none())
    }

    fn shape(&self) -> Shape {
        let seen = |test: fn(&StackTraits) -> bool| {
            self.reads(self.key, test) || self.alongside().any(|(key, _)| self.reads(key, test))
        };
        // Kernels may fill new tensors, but beside older ones they may as well compute on those.
        let computes = || {
            let launches = self
                .usage
                .totals
                .launches
                .saturating_sub(self.from.launches);
            let half = self.row.allocations / 2;
            self.settled_blocks() > 0 && (launches >= half || self.row.most_blocks <= half)
        };
        if self.row.replaces_blocks() {
            Shape::Lengthening
        } else if seen(|traits| traits.backward) {
            Shape::Training
        } else if seen(runs_model) {
            Shape::Inference
        } else if self.key.0 == Kind::Tensor && !self.has_temporaries() && !computes() {
            Shape::Filling
        } else {
            Shape::Plain
        }
    }
}

/// The rows of a GPU that were still growing at `now`, the largest gain first.
/// `refused` says that memory ran out then.
fn find<'a>(trace: &'a Trace, usage: &'a Usage, now: Progress, refused: bool) -> Vec<Growth<'a>> {
    let growth = |(key, row): (RowKey, &'a Row)| {
        let gained = steady_gain(row)?;
        let (half, last) = (row.rises[(row.rises.len() - 1) / 2], row.rises.last()?);
        let (from, until) = (row.rises[0].when, last.when);
        let suspect = GrowingRow {
            trace,
            usage,
            key,
            row,
            from,
            until,
        };
        if stopped_long_ago(row, from, until, now) || !suspect.repeats(refused) {
            return None;
        }
        let level = |rise: &Rise| steps::level(row, rise);
        // A peak also has the step's own blocks, or a block and its replacement.
        let gained = match level(last) < last.peak {
            true if row.replaces_blocks() && row.most_blocks <= 2 => last.peak - last.kept,
            true if suspect.is_counted() => match steps::slope(row) {
                Some(each) => (each * last.steps as f64) as u64,
                None => last.kept + last.kept / last.steps.max(LEAST_STEPS),
            },
            true if row.replaces_blocks() => last.kept,
            _ => gained,
        }
        .min(gained);
        let seconds = (until.t - half.when.t) as f64 / 1e6;
        Some(Growth {
            key,
            stack: trace.stack(key.1),
            shape: suspect.shape(),
            gained,
            pace: suspect.pace(gained),
            from,
            until,
            rate: (seconds > 0.0)
                .then(|| level(last).saturating_sub(level(&half)) as f64 / seconds),
        })
    };
    // Where communicators can be counted, their number alone says whether NCCL's memory leaks.
    // What NCCL imports is counted in the rank that owns it.
    let counted = communicators::are_seen(trace);
    let by_itself = |&(key, _): &(RowKey, &Row)| {
        !(communicators::is_nccl(trace, key) && (counted || key.0 == Kind::Imported))
    };
    let mut found: Vec<Growth> = rows(trace, usage)
        .filter(by_itself)
        .filter_map(growth)
        .collect();
    found.extend(communicators::leak(trace, usage, now));
    found.sort_by_key(|growth| std::cmp::Reverse(growth.gained));
    found
}
