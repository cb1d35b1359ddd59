//! Compares two runs, which may differ in pids, hosts, GPUs, directories and line numbers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::words::file_name;
use crate::{
    Cause, ComparedFinding, Comparison, FindingId, GpuChange, Holder, Process, Report, Severity,
    Site, SiteChange, Stack,
};

const MOST_SITES: usize = 50;

/// How `now` differs from `before`.
pub fn compare(before: &Report, now: &Report) -> Comparison {
    let mut comparison = Comparison {
        run: before.run.clone(),
        complete: before.coverage.complete,
        new: Vec::new(),
        gone: Vec::new(),
        unchanged: Vec::new(),
        gpus: gpu_changes(before, now),
        sites: site_changes(before, now),
    };
    for pair in pair_up(mistakes(before), mistakes(now)) {
        match pair {
            (Some(old), Some(own)) if worst(&own) <= worst(&old) => {
                comparison.unchanged.extend(own)
            }
            (_, Some(own)) => comparison.new.extend(own),
            (old, None) => comparison.gone.extend(old.into_iter().flatten()),
        }
    }
    for list in [
        &mut comparison.new,
        &mut comparison.gone,
        &mut comparison.unchanged,
    ] {
        list.sort_by_key(|mistake| Reverse(mistake.severity));
    }
    comparison
}

fn worst(mistakes: &[ComparedFinding]) -> Option<Severity> {
    mistakes.iter().map(|mistake| mistake.severity).max()
}

/// A file's name and a function: what is left of a place when code is moved or edited.
type Function = Option<(String, Option<String>)>;
/// The directory only tells apart files of one name; then the line or the address.
type Line = (Option<String>, u64);
/// Things by what they are, and then in the order of their lines.
type Groups<K, V> = BTreeMap<K, BTreeMap<Line, V>>;

fn split(site: Option<&Site>) -> (Function, Line) {
    let number = site.and_then(|site| site.line.map(u64::from).or(site.offset));
    let function = site.map(|site| (file_name(&site.file).to_owned(), site.function.clone()));
    // Ranks of one job can run the same file from different directories.
    let package = site
        .filter(|site| site.file.contains("-packages/"))
        .map(|site| site.short_file.clone());
    (function, (package, number.unwrap_or(0)))
}

/// Pairs the lines of each group in their order. Where one run has more, the nearest are paired.
fn pair_up<K: Ord, V>(mut before: Groups<K, V>, now: Groups<K, V>) -> Vec<(Option<V>, Option<V>)> {
    let mut pairs = Vec::new();
    for (key, own) in now {
        let mut old = Vec::from_iter(before.remove(&key).unwrap_or_default());
        let mut own = Vec::from_iter(own);
        while old.len() != own.len() {
            let (longer, shorter) = if old.len() > own.len() {
                (&old, &own)
            } else {
                (&own, &old)
            };
            let distance = |&place: &usize| {
                let line = longer[place].0.1;
                shorter.iter().map(|other| other.0.1.abs_diff(line)).min()
            };
            let odd = (0..longer.len()).max_by_key(distance).unwrap_or(0);
            pairs.push(if old.len() > own.len() {
                (Some(old.remove(odd).1), None)
            } else {
                (None, Some(own.remove(odd).1))
            });
        }
        pairs.extend(
            old.into_iter()
                .zip(own)
                .map(|(old, own)| (Some(old.1), Some(own.1))),
        );
    }
    let left = before.into_values().flat_map(BTreeMap::into_values);
    pairs.extend(left.map(|old| (Some(old), None)));
    pairs
}

fn mistakes(report: &Report) -> Groups<(FindingId, Option<Cause>, Function), Vec<ComparedFinding>> {
    let mut groups = Groups::<_, Vec<_>>::new();
    for told in &report.groups {
        let lead = report.lead(told);
        // Which request is the last straw differs from run to run, so a refusal goes by its culprit
        // if it has one, and otherwise by its cause alone.
        let site = match lead.id {
            FindingId::OutOfMemory => lead.culprit_site.as_ref(),
            FindingId::Killed | FindingId::OrphanProcess => None,
            _ => lead.site.as_ref(),
        };
        let (function, line) = split(site);
        let group = groups.entry((lead.id, lead.cause, function)).or_default();
        let sizes = told
            .findings
            .iter()
            .filter_map(|&finding| report.findings[finding].bytes);
        group.entry(line).or_default().push(ComparedFinding {
            id: lead.id,
            cause: lead.cause,
            severity: lead.severity,
            site: lead.site.clone(),
            summary: told.summary.clone(),
            bytes: sizes.reduce(u64::saturating_add),
            is_told: lead.is_told,
        });
    }
    groups
}

fn last_attempt(report: &Report) -> impl Iterator<Item = &Process> {
    let last = report
        .processes
        .iter()
        .filter_map(|process| process.attempt)
        .max();
    report
        .processes
        .iter()
        .filter(move |process| process.attempt.is_none() || process.attempt == last)
}

/// The used GPUs, each by the first rank at home there and its place among that rank's; or, if it
/// is no rank's home, by its place among such GPUs.
fn gpus_by_part(report: &Report) -> BTreeMap<(bool, u32, usize), usize> {
    let mut first_rank = vec![None; report.gpus.len()];
    for process in last_attempt(report) {
        for used in process
            .gpus
            .iter()
            .filter(|used| used.standing == crate::Standing::Home)
        {
            first_rank[used.gpu] = first_rank[used.gpu].into_iter().chain(process.rank).min();
        }
    }
    let mut counts = BTreeMap::new();
    let used = (0..report.gpus.len()).filter(|&gpu| report.gpus[gpu].used);
    let keyed = used.map(|gpu| {
        let rank = first_rank[gpu];
        let place = *counts
            .entry(rank)
            .and_modify(|count| *count += 1)
            .or_insert(0);
        ((rank.is_none(), rank.unwrap_or(0), place), gpu)
    });
    keyed.collect()
}

fn gpu_changes(before: &Report, now: &Report) -> Vec<GpuChange> {
    let (old, own) = (gpus_by_part(before), gpus_by_part(now));
    // A part that only one run has, as when only one has ranks, goes by the GPU's name.
    let mut left: BTreeSet<_> = old
        .iter()
        .filter(|(part, _)| !own.contains_key(part))
        .map(|(_, &gpu)| (before.gpus[gpu].full_label.as_str(), gpu))
        .collect();
    let mut changes = Vec::new();
    for (part, &gpu) in &own {
        let own = &now.gpus[gpu];
        let old = old.get(part).copied().or_else(|| {
            let name = own.full_label.as_str();
            let &found = left.range((name, 0)..=(name, usize::MAX)).next()?;
            left.take(&found).map(|(_, gpu)| gpu)
        });
        changes.push(GpuChange {
            label: own.full_label.clone(),
            before_bytes: old.map(|gpu| before.gpus[gpu].peak_bytes),
            after_bytes: Some(own.peak_bytes),
        });
    }
    let mut left = Vec::from_iter(left.into_iter().map(|(_, gpu)| gpu));
    left.sort_unstable();
    changes.extend(left.into_iter().map(|gpu| GpuChange {
        label: before.gpus[gpu].full_label.clone(),
        before_bytes: Some(before.gpus[gpu].peak_bytes),
        after_bytes: None,
    }));
    changes
}

/// The function that the user's line called, which tells most lines of one function apart.
fn callee(stack: &Stack) -> Option<String> {
    let called = stack.python.get(stack.traits.user?.checked_sub(1)?)?;
    called.function.clone()
}

fn held_by_line(report: &Report) -> Groups<(Function, Option<String>), (Site, u64)> {
    let mut groups = Groups::<_, (Site, u64)>::new();
    for process in last_attempt(report) {
        for Holder { bytes, stack, .. } in process.gpus.iter().flat_map(|used| &used.peak_holders) {
            let Some((stack, site)) = stack
                .as_ref()
                .and_then(|stack| Some((stack, stack.site()?)))
            else {
                continue;
            };
            let (function, line) = split(Some(&site));
            let group = groups.entry((function, callee(stack))).or_default();
            let held = group
                .entry(line)
                .or_insert_with(|| (site.seen_from(process.cwd.as_deref()), 0));
            held.1 = held.1.saturating_add(*bytes);
        }
    }
    groups
}

fn held_by_no_line(report: &Report) -> u64 {
    let uses = last_attempt(report).flat_map(|process| &process.gpus);
    uses.flat_map(|used| &used.peak_holders)
        .filter(|holder| {
            holder
                .stack
                .as_ref()
                .is_none_or(|stack| stack.user_frame().is_none())
        })
        .fold(0, |sum, holder| sum.saturating_add(holder.bytes))
}

fn site_changes(before: &Report, now: &Report) -> Vec<SiteChange> {
    // A line that calls several functions was in several groups.
    let mut lines = BTreeMap::<_, (u64, u64)>::new();
    let pairs = pair_up(held_by_line(before), held_by_line(now));
    let moved: BTreeMap<Site, Site> = pairs
        .iter()
        .filter_map(|(old, own)| Some((old.as_ref()?.0.clone(), own.as_ref()?.0.clone())))
        .collect();
    let came_from: BTreeMap<&Site, &Site> = moved.iter().map(|(old, own)| (own, old)).collect();
    for (old, own) in pairs {
        let ((old, before_bytes), (own, after_bytes)) = (old.unzip(), own.unzip());
        let own = own.or_else(|| moved.get(old.as_ref()?).cloned());
        let old = old.or_else(|| came_from.get(own.as_ref()?).map(|&site| site.clone()));
        let sums = lines.entry((own, old)).or_default();
        sums.0 = sums.0.saturating_add(before_bytes.unwrap_or(0));
        sums.1 = sums.1.saturating_add(after_bytes.unwrap_or(0));
    }
    lines.insert(
        (None, None),
        (held_by_no_line(before), held_by_no_line(now)),
    );
    let changed = lines
        .into_iter()
        .filter(|(_, (before, after))| before != after);
    let mut changes: Vec<_> = changed
        .map(
            |((site, before_site), (before_bytes, after_bytes))| SiteChange {
                site,
                before_site,
                before_bytes,
                after_bytes,
            },
        )
        .collect();
    changes.sort_by_key(|change| Reverse(change.before_bytes.abs_diff(change.after_bytes)));
    changes.truncate(MOST_SITES);
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paired(before: &[u64], now: &[u64]) -> Vec<(Option<u64>, Option<u64>)> {
        let group =
            |lines: &[u64]| [((), lines.iter().map(|&line| ((None, line), line)).collect())].into();
        let mut pairs = pair_up(group(before), group(now));
        pairs.sort();
        pairs
    }

    #[test]
    fn lines_that_all_moved_are_paired_in_order() {
        assert_eq!(
            paired(&[10, 12], &[12, 14]),
            [(Some(10), Some(12)), (Some(12), Some(14))]
        );
    }

    #[test]
    fn the_line_that_is_near_no_other_is_the_added_or_removed_one() {
        assert_eq!(
            paired(&[30], &[5, 31]),
            [(None, Some(5)), (Some(30), Some(31))]
        );
        assert_eq!(
            paired(&[5, 30], &[6]),
            [(Some(5), Some(6)), (Some(30), None)]
        );
    }
}
