//! Finds the rows that gain memory step after step.
//!
//! Nothing marks a step. A row's allocation count stands in for one, and the rows whose counts
//! advance with it show that there is a loop, and how often it has turned.

use std::sync::Arc;

use gpuwatch_trace::Kind;

use crate::fold::{Progress, Rise, Row, RowKey, Usage};
use crate::holdings::is_segment;
use crate::{Stack, Trace};

/// Fewer steps than this show no trend.
const LEAST_STEPS: u64 = 8;
/// Allocations this far apart are paced by something: they are not one burst of set-up.
const PACE_US: u64 = 2000;
/// More layers, or buffers, than a program is likely to set up in one loop.
const MANY: u64 = 64;

/// A row that grows.
pub(crate) struct Climb<'a> {
    pub key: RowKey,
    pub stack: Option<&'a Arc<Stack>>,
    pub gained: u64,
    pub steps: u64,
    pub from: Progress,
    pub until: Progress,
    /// Bytes in each second, over the later half of the climb.
    pub rate: Option<f64>,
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
    let [first, .., previous, last] = row.rises.as_slice() else {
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
    if late <= 0.0 || late < 0.6 * middle || recent < enough {
        return None;
    }
    let before_first = (last.peak - first.peak) as f64 / span as f64 * first.allocations as f64;
    Some(last.peak - first.peak + first.peak.min(before_first as u64))
}

/// Whether the process went on for long after the row stopped, as it does after set-up.
fn left_behind(row: &Row, from: Progress, until: Progress, now: Progress) -> bool {
    let far = |after: u64, during: u64| {
        after as f64 > during as f64 * (0.18 + 2.0 / row.allocations as f64) + 4.0
    };
    far(
        now.allocations.saturating_sub(row.last_active),
        row.last_active.saturating_sub(from.allocations),
    ) || far(now.launches.saturating_sub(until.launches), until.launches)
}

fn is_paced(rises: &[Rise]) -> bool {
    let stretches = || rises.windows(2).map(|pair| (pair[0], pair[1]));
    let slow = stretches().filter(|(a, b)| {
        b.when.t - a.when.t >= PACE_US.saturating_mul(b.allocations - a.allocations)
    });
    let launching = stretches().filter(|(a, b)| b.when.launches > a.when.launches);
    launching.count() >= 2 || slow.count() * 4 >= stretches().count() * 3
}

/// Whether a row is the gradient that `backward()` starts from, which is made once in each call.
pub(crate) fn counts_backward_calls(trace: &Trace, key: RowKey) -> bool {
    let innermost = trace.stack(key.1).and_then(|stack| stack.python.first());
    matches!(key.0, Kind::Tensor | Kind::Pool)
        && innermost.is_some_and(|frame| frame.name() == "_make_grads")
}

/// The turns of a loop, from the allocation counts of its lines.
fn turns(counts: &[u64]) -> Option<u64> {
    let usual = commonest(counts.to_vec())?;
    // An operator may make a temporary or two. A line that logs now and then is much rarer.
    let divides =
        |count: &u64| (2..=4).any(|times| usual.abs_diff(count.saturating_mul(times)) <= times);
    Some(
        counts
            .iter()
            .copied()
            .filter(divides)
            .min()
            .unwrap_or(usual),
    )
}

/// The value that is commonest, give or take one; the least of those that tie.
fn commonest(mut counts: Vec<u64>) -> Option<u64> {
    counts.sort_unstable();
    let near = |count: u64| {
        counts.partition_point(|&c| c <= count + 1) - counts.partition_point(|&c| c + 1 < count)
    };
    counts
        .iter()
        .copied()
        .min_by_key(|&count| std::cmp::Reverse(near(count)))
}

/// The rows of a GPU that were still growing at `now`, the largest gain first.
/// `refused` says that memory ran out then.
pub(crate) fn climbs<'a>(
    trace: &'a Trace,
    usage: &'a Usage,
    now: Progress,
    refused: bool,
) -> Vec<Climb<'a>> {
    let rows = || {
        usage
            .rows
            .iter()
            .filter(|&(&key, row)| !row.rises.is_empty() && !is_segment(trace, usage, key))
    };
    let reading = |key: &RowKey| trace.stack(key.1).map(|stack| &stack.reading);
    // One forward pass, or the building of one model, also repeats a line for each layer.
    let layered = |key: &RowKey| {
        reading(key).is_some_and(|r| {
            r.module_call.is_some() || r.building || r.deserialiser || r.backward || r.importing
        })
    };
    let mut found = Vec::new();
    for (key, row) in rows() {
        let Some(gained) = steady_gain(row) else {
            continue;
        };
        let (from, until) = (row.rises[0].when, row.rises[row.rises.len() - 1].when);
        if left_behind(row, from, until, now) {
            continue;
        }
        let length = until.allocations - from.allocations;
        let halfway = from.allocations + length / 2;
        let earliest = from.allocations.saturating_sub(length / 4 + 16);
        let alongside = |companion: &Row| {
            companion.allocations >= LEAST_STEPS
                && companion.last_active >= halfway
                && (earliest..=halfway).contains(&companion.rises[0].when.allocations)
        };
        // Past the recorder's rate budget a call goes on in a second row, with no native frames.
        let same_call = |other: &RowKey| {
            let stacks = trace.stack(key.1).zip(trace.stack(other.1));
            other == key
                || other.0 == key.0
                    && stacks.is_some_and(|(a, b)| {
                        !a.python.is_empty()
                            && a.python == b.python
                            && a.native.is_empty() != b.native.is_empty()
                    })
        };
        let in_step: Vec<&Row> = rows()
            .filter(|&(other, companion)| {
                !same_call(other) && !layered(other) && alongside(companion)
            })
            .map(|(_, companion)| companion)
            .collect();
        // A row that earlier steps emptied is only part of the way through a larger step.
        let undrained = row.allocations - row.drained_at.unwrap_or(0);
        // A pass through distinct layers cannot have more turns than the model has tensors.
        let settled = rows().filter(|(_, other)| {
            other
                .rises
                .last()
                .is_some_and(|r| r.when.allocations <= from.allocations)
        });
        let tensors = settled.fold(0u64, |sum, (_, other)| {
            sum.saturating_add(other.most_blocks)
        });
        // Layers can also be called one by one, or written as plain operators, outside any module.
        let first_pass = trace
            .stack(key.1)
            .is_some_and(|stack| stack.grad == Some(true))
            && rows().all(|(_, other)| other.backward_frees == 0)
            && rows().all(|(_, other)| {
                !alongside(other) || other.allocations <= tensors.saturating_mul(2)
            });
        if first_pass {
            continue;
        }
        let repeats = if layered(key) {
            let forward = reading(key).is_some_and(|r| r.module_call.is_some() && !r.building);
            let many_passes = undrained > tensors.saturating_mul(2).max(MANY / 4);
            !in_step.is_empty() && (undrained >= row.allocations / 3 * 2 || many_passes)
                || forward && many_passes
        } else if undrained < (row.allocations / 3 * 2).min(MANY) {
            false
        } else {
            in_step
                .iter()
                .any(|companion| steady_gain(companion).is_none())
                || is_paced(&row.rises)
                || key.0 == Kind::Imported && row.allocations >= MANY / 4
                || refused && row.allocations >= MANY
        };
        if !repeats {
            continue;
        }
        let mut counts: Vec<u64> = in_step
            .iter()
            .map(|companion| companion.allocations)
            .collect();
        let calls = rows()
            .filter(|(other, _)| same_call(other))
            .fold(0u64, |sum, (_, other)| {
                sum.saturating_add(other.allocations)
            });
        counts.extend((!layered(key)).then_some(calls));
        let backward = rows().filter(|&(&other, companion)| {
            counts_backward_calls(trace, other) && alongside(companion)
        });
        let steps = commonest(
            backward
                .map(|(_, companion)| companion.allocations)
                .collect(),
        )
        .or_else(|| turns(&counts));
        let (half, last) = (
            row.rises[(row.rises.len() - 1) / 2],
            row.rises[row.rises.len() - 1],
        );
        let seconds = (last.when.t - half.when.t) as f64 / 1e6;
        found.push(Climb {
            key: *key,
            stack: trace.stack(key.1),
            gained,
            steps: steps.unwrap_or(calls).min(calls),
            from,
            until,
            rate: (seconds > 0.0).then(|| (last.peak - half.peak) as f64 / seconds),
        });
    }
    found.sort_by_key(|climb| std::cmp::Reverse(climb.gained));
    found
}
