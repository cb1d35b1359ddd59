//! Finds, on each machine, the processes that were started together.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::{Place, Sets, place};
use crate::job::claim::{self, is_bystander, is_offspring, launcher_in, run_name};
use crate::job::{Proc, ProcId};
use crate::words::SECOND;

/// Ranks of one launch start within this time of each other's lives.
pub(super) const LAUNCH_GAP: u64 = 60 * SECOND;
/// Processes that are started in one go start within this time.
const ONE_GO: u64 = 2 * SECOND;

/// What a common parent says of its children.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Bond {
    /// Nothing: it is a shell, or something else that may start unrelated jobs.
    None,
    /// It runs under the preload, so children that live at the same time are one job.
    Loose,
    /// It is their launcher: they are one run.
    Launcher,
}

/// A process, traced or not: its machine, PID namespace, pid and start.
type Anchor = (usize, Option<u64>, u32, Option<u64>);
pub(super) type Signature<'a> = Vec<(&'static str, &'a str)>;

/// The processes that one parent started together.
pub(super) struct Batch<'a> {
    pub members: Vec<ProcId>,
    pub places: HashMap<Place, ProcId>,
    pub signature: Option<(Signature<'a>, Option<&'a str>)>,
    pub first: u64,
    pub last: u64,
}

fn anchor(procs: &[Proc], id: ProcId) -> (Anchor, Bond) {
    let proc = &procs[id];
    let header = &proc.trace.header;
    let at = |pid, ticks| (proc.machine, header.pid_ns, pid, ticks);
    // A server may start its workers through several engines, and they are still one launch.
    if let Some(root) = std::iter::successors(proc.parent, |&above| procs[above].parent).last() {
        let root = &procs[root].trace.header;
        return (at(root.pid, root.start_ticks), Bond::Launcher);
    }
    // A launcher may start each rank through a wrapper script.
    let beyond_wrappers = header
        .ancestors
        .iter()
        .find(|ancestor| !is_bystander(ancestor));
    if let Some(launcher) = beyond_wrappers.filter(|found| launcher_in(&found.command).is_some()) {
        return (at(launcher.pid, launcher.start_ticks), Bond::Launcher);
    }
    let Some(parent) = header.ancestors.first() else {
        return (at(header.pid, header.start_ticks), Bond::None);
    };
    let served = header
        .command
        .first()
        .is_some_and(|title| title.starts_with("ray::"));
    let bond = if is_bystander(parent) {
        Bond::None
    } else if served {
        Bond::Loose
    } else if is_offspring(proc.trace) || proc.trace.var("TORCHELASTIC_RESTART_COUNT") > Some("0") {
        Bond::Launcher
    } else if parent.preloaded == Some(true) {
        Bond::Loose
    } else {
        Bond::None
    };
    (at(parent.pid, parent.start_ticks), bond)
}

/// A command line without its numbers.
fn shape(proc: &Proc) -> String {
    let characters = proc
        .trace
        .header
        .command
        .iter()
        .flat_map(|argument| argument.chars());
    characters.filter(|c| !c.is_ascii_digit()).collect()
}

impl<'a> Batch<'a> {
    fn signature_of(proc: &Proc<'a>) -> Option<(Signature<'a>, Option<&'a str>)> {
        let restarts = proc.trace.var("TORCHELASTIC_RESTART_COUNT");
        proc.claim.map(|_| (claim::signature(proc.trace), restarts))
    }

    fn admits(&self, procs: &[Proc<'a>], proc: &Proc<'a>, bond: Bond) -> bool {
        let eldest = &procs[self.members[0]];
        let overlaps = proc.born() <= self.last;
        let related = bond > Bond::None || run_name(proc.trace).is_some();
        let Some(place) = place(proc) else {
            let together = proc.born() <= eldest.first() + 20_000
                && self.places.is_empty()
                && shape(proc) == shape(eldest);
            let in_one_go = bond == Bond::Launcher && proc.born() <= eldest.born() + ONE_GO / 20;
            return in_one_go || overlaps && (related || together);
        };
        if self.places.is_empty() {
            return overlaps && related;
        }
        let own = Self::signature_of(proc);
        if own.is_some() && self.signature.is_some() && own != self.signature {
            return false;
        }
        match self.places.get(&place).map(|&holder| &procs[holder]) {
            None => proc.born() <= self.last.saturating_add(LAUNCH_GAP),
            // A place that is taken means a new launch, unless both only inherited it.
            Some(holder) => {
                bond > Bond::None
                    && place.1.is_none()
                    && proc.born() <= holder.last_known()
                    && (proc.born() <= holder.born() + ONE_GO && is_offspring(proc.trace)
                        || shape(proc) != shape(holder))
            }
        }
    }

    fn add(&mut self, id: ProcId, proc: &Proc<'a>) {
        self.members.push(id);
        self.places.extend(place(proc).map(|place| (place, id)));
        self.signature = self.signature.take().or_else(|| Self::signature_of(proc));
        self.first = self.first.min(proc.born());
        self.last = self.last.max(proc.last_known());
    }
}

/// Splits the leaders into batches, and joins in `runs` those that one launcher started.
pub(super) fn batches<'a>(
    procs: &[Proc<'a>],
    leaders: &[ProcId],
    runs: &mut Sets,
) -> Vec<Batch<'a>> {
    let mut families: BTreeMap<_, Vec<(ProcId, Bond)>> = BTreeMap::new();
    for &id in leaders {
        let (mut anchor, bond) = anchor(procs, id);
        let name = run_name(procs[id].trace);
        if name.is_some() && bond < Bond::Launcher {
            anchor = (anchor.0, None, 0, None);
        }
        families.entry((anchor, name)).or_default().push((id, bond));
    }
    let mut all = Vec::new();
    for mut family in families.into_values() {
        family.sort_by_key(|&(id, _)| procs[id].birth_order());
        let restarted = family.iter().any(|&(_, bond)| bond == Bond::Launcher);
        let mut own: Vec<Batch> = Vec::new();
        for &(id, bond) in &family {
            let proc = &procs[id];
            let mut recent = own.iter_mut().rev().take(4);
            if let Some(batch) = recent.find(|batch| batch.admits(procs, proc, bond)) {
                batch.add(id, proc);
            } else {
                let (members, places) = (Vec::new(), HashMap::default());
                let mut batch = Batch {
                    members,
                    places,
                    signature: None,
                    first: u64::MAX,
                    last: 0,
                };
                batch.add(id, proc);
                own.push(batch);
            }
            if restarted {
                runs.join(id, family[0].0);
            }
        }
        all.extend(own);
    }
    all
}
