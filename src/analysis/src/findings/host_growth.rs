//! `host-growth`: a process's own memory on the host climbs with its work, and does not level off.

use foldhash::HashMap;

use super::prelude::*;
use crate::fold::{HostHistory, Level};
use crate::words::{MIB, duration, grouped};

/// The parts of a run, at its end, that may show the climb. What comes before is warm-up.
const SPANS: [f64; 3] = [0.875, 0.75, 0.5];
/// The climb must show in each of so many stretches of equal work.
const STRETCHES: u64 = 6;
/// It must still be under way in the last part of so many.
const LAST_PART: u64 = 12;
const LEAST_GAIN: u64 = 128 * MIB;
const LEAST_STEPS: u64 = 2 * STRETCHES;
/// A cache that fills gains less and less. This is the least for the later half, against the earlier.
const LEAST_PACE: f64 = 0.8;
/// A limit that is further off than this is no risk.
const HORIZON: u64 = 30 * 24 * 3600 * SECOND;

words! {
    enum Limit {
        Cgroup = "cgroup",
        Ram = "ram",
        AddressSpace = "address-space",
    }
}

#[derive(Clone, Copy)]
struct Climb {
    from: Level,
    to: Level,
    /// At the pace of the median stretch, so that one large buffer does not count.
    gained: u64,
}

impl Climb {
    fn micros(&self) -> u64 {
        self.to.when.t.saturating_sub(self.from.when.t).max(1)
    }

    fn per_second(&self) -> f64 {
        self.gained as f64 * SECOND as f64 / self.micros() as f64
    }

    fn steps(&self) -> Option<u64> {
        Some(self.to.steps.saturating_sub(self.from.steps)).filter(|&steps| steps >= LEAST_STEPS)
    }
}

/// The limit that is reached first.
#[derive(Clone, Copy)]
struct Ceiling {
    limit: Limit,
    size: Option<u64>,
    /// From the end of the climb.
    micros: u64,
}

pub(super) struct Leak {
    pub id: ProcId,
    climb: Climb,
    ceiling: Option<Ceiling>,
}

impl Leak {
    /// Whether it came after all training, in a process that ended well. An evaluation that gathers
    /// its results is as long as its data, however long the job trains.
    fn is_over(&self, scope: Scope) -> bool {
        let (proc, Climb { from, to, .. }) = (&scope[self.id], self.climb);
        let rows = proc.trace.used().flat_map(|(_, usage)| usage.rows.iter());
        let backward = rows.filter(|(key, _)| proc.trace.traits(key.1).backward);
        let middle = from.when.allocations.midpoint(to.when.allocations);
        let last = backward.map(|(_, row)| row.last_active).max();
        proc.status() == Some(0) && last.is_some_and(|last| last < middle)
    }
}

impl Occurrence for Leak {
    fn subject(&self, scope: Scope) -> Subject {
        let severity = match self.is_over(scope) {
            true => Severity::Note,
            false => Severity::Warning,
        };
        Subject::new(severity, [self.id], [])
    }

    fn mistake(&self, scope: Scope) -> impl Ord {
        self.is_over(scope)
    }

    fn place(&self, scope: Scope) -> impl Ord {
        scope.nodes[&scope[self.id].node]
    }
}

/// Bytes gained for each allocation or launch.
fn slope(from: &Level, to: &Level) -> f64 {
    (to.bytes as f64 - from.bytes as f64) / (to.when.work() - from.when.work()) as f64
}

/// A steady climb of the lowest levels, in the last `share` of a process's work.
fn climb_in(levels: &[Level], share: f64) -> Option<Climb> {
    let last = levels.last()?;
    let end = last.when.work();
    let width = (end as f64 * share) as u64 / STRETCHES;
    let floor = |stretch: u64| {
        let start = end.checked_sub(width * (STRETCHES - stretch))?;
        let within = |level: &&Level| (start..start + width).contains(&level.when.work());
        levels.iter().filter(within).min_by_key(|level| level.bytes)
    };
    let marks: Vec<&Level> = (0..STRETCHES)
        .map(floor)
        .chain([Some(last)])
        .collect::<Option<_>>()?;
    let (first, middle) = (marks[0], marks[marks.len() / 2]);
    let mut slopes = Vec::from_iter(marks.windows(2).map(|pair| slope(pair[0], pair[1])));
    slopes.sort_by(f64::total_cmp);
    let typical = slopes[slopes.len() / 2].min(slope(first, last));
    let climb = Climb {
        from: *first,
        to: *last,
        gained: (typical * (end - first.when.work()) as f64) as u64,
    };
    // Without steps, a loop shows in that no new line has called CUDA.
    let loops = climb.steps().is_some() || first.stacks == last.stacks;
    let is_steady =
        slopes[0] >= typical / 4.0 && slope(middle, last) >= slope(first, middle) * LEAST_PACE;
    // A cache may have become full within the last stretch.
    let earlier = &levels[..levels.len() - 1];
    let lately = earlier
        .iter()
        .filter(|level| level.when.work() >= end - end / LAST_PART);
    let lately = lately.min_by_key(|level| level.bytes).or(earlier.last())?;
    let goes_on = slope(lately, last) >= typical / 3.0;
    (loops && is_steady && goes_on && climb.gained >= LEAST_GAIN).then_some(climb)
}

fn climb(history: &HostHistory) -> Option<Climb> {
    // The last level can come after the loop has ended, and let go of everything.
    let levels = match history.levels.as_slice() {
        [.., before, last] if last.bytes <= before.bytes => history.levels.split_last()?.1,
        all => all,
    };
    SPANS.into_iter().find_map(|share| climb_in(levels, share))
}

/// `together` is the rate of all the processes that grow on its node.
fn ceiling(history: &HostHistory, climb: &Climb, together: f64) -> Option<Ceiling> {
    let host = history.at_last_level.as_deref()?;
    let left = |size: Option<u64>, used: Option<u64>| Some(size?.saturating_sub(used?));
    let (cgroup, addresses) = (
        host.cgroup_memory_limit_bytes,
        host.address_space_limit_bytes,
    );
    let limits = [
        (
            Limit::Cgroup,
            cgroup,
            left(cgroup, HostHistory::cgroup_held(host)),
            together,
        ),
        (
            Limit::Ram,
            host.memory_total_bytes,
            host.memory_available_bytes,
            together,
        ),
        (
            Limit::AddressSpace,
            addresses,
            left(addresses, host.virtual_bytes),
            climb.per_second(),
        ),
    ];
    let reached = limits.into_iter().filter_map(|(limit, size, room, rate)| {
        let after_reading = (room? as f64 / rate * SECOND as f64) as u64;
        let micros = after_reading
            .saturating_add(host.t)
            .saturating_sub(climb.to.when.t);
        Some(Ceiling {
            limit,
            size,
            micros,
        })
    });
    reached.min_by_key(|ceiling| ceiling.micros)
}

pub(super) fn detect(scope: Scope) -> Vec<Leak> {
    let climbs = scope
        .procs()
        .filter_map(|(id, proc)| Some((id, climb(&proc.trace.host)?)));
    let mut on_node: HashMap<usize, Vec<(ProcId, Climb)>> = HashMap::default();
    for (id, climb) in climbs {
        on_node.entry(scope[id].node).or_default().push((id, climb));
    }
    let mut all = Vec::new();
    for climbs in on_node.values() {
        for &(id, climb) in climbs {
            let beside = climbs
                .iter()
                .filter(|other| scope[other.0].overlaps(&scope[id]));
            let together = beside.map(|other| other.1.per_second()).sum();
            let ceiling = ceiling(&scope[id].trace.host, &climb, together);
            if ceiling.is_none_or(|ceiling| ceiling.micros <= HORIZON) {
                all.push(Leak { id, climb, ceiling });
            }
        }
    }
    all.sort_by_key(|leak| (std::cmp::Reverse(leak.climb.gained), leak.id));
    all
}

pub(super) fn describe(scope: Scope, hits: &[&Leak], subject: &Subject, finding: &mut Finding) {
    let Leak { id, climb, ceiling } = *hits[0];
    let per_step = climb.steps().map(|steps| climb.gained / steps);
    let per_minute = (climb.per_second() * 60.0) as u64;
    let rate = match per_step {
        Some(size) => format!("{} a step", bytes(size)),
        None => format!("{} a minute", bytes(per_minute)),
    };
    let who = subject.who(scope);
    let gains = agree(hits.len(), "gains about", "each gain up to");
    finding.summary = format!("{who} {gains} {rate} of the host's memory");
    let steps_left = ceiling.zip(climb.steps()).map(|(ceiling, steps)| {
        (steps as f64 * ceiling.micros as f64 / climb.micros() as f64) as u64
    });
    if let Some(Ceiling {
        limit,
        size,
        micros,
    }) = ceiling
    {
        let what = match limit {
            Limit::Cgroup => "its cgroup's limit",
            Limit::Ram => "the end of the host's RAM",
            Limit::AddressSpace => "its limit on addresses (ulimit -v)",
        };
        let size = size.map_or(String::new(), |size| format!(" ({})", bytes(size)));
        let steps = steps_left.map_or(String::new(), |it| format!(", or {} steps", grouped(it)));
        let verb = if scope[id].end == End::Running {
            "reaches"
        } else {
            "would reach"
        };
        finding.summary += &match micros < SECOND {
            true => format!(", and has come to {what}{size}"),
            false => format!(
                "; at that rate the job {verb} {what}{size} in about {}{steps}",
                duration(micros)
            ),
        };
    }
    finding.locate(scope, id, None, climb.to.when.t);
    finding.bytes = Some(hits.iter().map(|hit| hit.climb.gained).sum());
    let (name, lasted) = (scope.name(id), duration(climb.micros()));
    let (from, to) = (bytes(climb.from.bytes), bytes(climb.to.bytes));
    finding.say(
        Label::Seen,
        format!(
            "{name} went from {from} to {to} in {lasted} of work, without mapped files or shared \
             memory, and had not levelled off"
        ),
    );
    finding.say(
        Label::Why,
        "at the limit the kernel kills the job, with no message",
    );
    finding.advise(
        "look for a list, dictionary or cache that each step adds to, such as of batches, of \
         outputs moved to the CPU or of logged images; bound it, or write it to disk. If it is a \
         cache of the data set, check that all of the data fits",
        None,
    );
    finding.facts(json!({
        "bytes_per_step": per_step,
        "bytes_per_minute": per_minute,
        "own_bytes": climb.to.bytes,
        "limit": ceiling.map(|it| it.limit),
        "limit_bytes": ceiling.and_then(|it| it.size),
        "steps_until_full": steps_left,
        "seconds_until_full": ceiling.map(|it| it.micros / SECOND),
    }));
}
