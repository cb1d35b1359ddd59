//! The job node by node: its GPUs, its ranks, traced or not, and its call sites.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use gpuwatch_analysis::words::{distinct, numbered};
use gpuwatch_analysis::{FindingId, Frame, Holder, Report, Role, Severity, Stack};

use super::stacks::Stacks;
use crate::render::summary;

/// Call sites in all nodes' tables together.
const MOST_SITES: usize = 5000;

#[derive(Default, serde::Serialize)]
pub struct Node<'a> {
    host: &'a str,
    tone: Option<Severity>,
    gpus: Vec<usize>,
    /// The last line of any of its processes.
    until: u64,
    /// The ranks, and whoever else used a GPU.
    pub processes: Vec<usize>,
    /// Ranks without a trace that belong here, going by those around them.
    pub missing: Vec<u32>,
    /// With several nodes: a stack, the most at one process's peak and at its end, and how many
    /// processes held memory from there.
    sites: Vec<(Option<usize>, u64, u64, usize)>,
}

pub fn nodes<'a>(report: &'a Report, stacks: &mut Stacks) -> Vec<Node<'a>> {
    let count = report
        .processes
        .iter()
        .map(|process| process.node + 1)
        .max();
    let mut nodes = Vec::new();
    nodes.resize_with(count.unwrap_or(0), Node::default);
    for (index, gpu) in report.gpus.iter().enumerate() {
        nodes[gpu.node].gpus.push(index);
    }
    for (index, process) in report.processes.iter().enumerate() {
        let node = &mut nodes[process.node];
        node.host = process.host.as_deref().unwrap_or("an unnamed node");
        node.until = node.until.max(process.end_us);
        if process.role == Role::Rank || !process.gpus.is_empty() {
            node.processes.push(index);
        }
    }
    for finding in &report.findings {
        let tone = Some(finding.severity).filter(|&severity| severity > Severity::Note);
        let hit = finding
            .processes
            .iter()
            .map(|&process| report.processes[process].node);
        if finding.id == FindingId::MissingRanks {
            for (node, rank) in places(report, &finding.ranks) {
                nodes[node].missing.push(rank);
                // Even after a failure, when the finding is a note, this is the node to look at.
                nodes[node].tone = nodes[node].tone.max(Some(finding.severity));
            }
        }
        for node in hit {
            nodes[node].tone = nodes[node].tone.max(tone);
        }
    }
    if let several @ 2.. = nodes.len() {
        let most = (MOST_SITES / several).clamp(5, 20);
        for node in &mut nodes {
            node.missing = distinct(node.missing.drain(..));
            node.sites = sites(report, &node.processes, most, stacks);
        }
    }
    nodes
}

/// The ranks without a trace that belong to none of the nodes, such as "ranks 8-15".
pub fn absent(report: &Report, nodes: &[Node]) -> Option<String> {
    let placed = HashSet::<&u32>::from_iter(nodes.iter().flat_map(|node| &node.missing));
    let findings = report.findings.iter();
    let missing = findings.filter(|finding| finding.id == FindingId::MissingRanks);
    let ranks = missing.flat_map(|finding| &finding.ranks);
    let ranks = distinct(ranks.filter(|rank| !placed.contains(rank)).copied());
    (!ranks.is_empty()).then(|| numbered("rank", ranks))
}

/// The nodes of ranks that left no trace. They are known only if each node has a row of ranks.
fn places(report: &Report, missing: &[u32]) -> Vec<(usize, u32)> {
    let ranks = summary::current(report).filter(|process| process.role == Role::Rank);
    let size = ranks.clone().filter_map(|process| process.local_rank).max();
    let firsts = ranks.map(|process| {
        Some((
            process.rank?.checked_sub(process.local_rank?)?,
            process.node,
        ))
    });
    let (Some(firsts), Some(last_local)) = (firsts.collect::<Option<Vec<_>>>(), size) else {
        return Vec::new();
    };
    let firsts = distinct(firsts);
    if distinct(firsts.iter().map(|first| first.1)).len() < firsts.len() {
        return Vec::new();
    }
    let place = |&rank: &u32| {
        let &(first, node) = firsts[..firsts.partition_point(|first| first.0 <= rank)].last()?;
        (rank - first <= last_local).then_some((node, rank))
    };
    missing.iter().filter_map(place).collect()
}

/// A line's bytes in one process on one GPU, and its largest stack.
type Lines<'a> = HashMap<Option<*const Frame>, (u64, Option<&'a Arc<Stack>>)>;

fn by_line(holders: &[Holder]) -> Lines<'_> {
    let mut lines = Lines::new();
    for Holder { bytes, stack, .. } in holders {
        let line = stack.as_ref().and_then(|stack| stack.user_frame());
        lines
            .entry(line.map(Arc::as_ptr))
            .or_insert((0, stack.as_ref()))
            .0 += bytes;
    }
    lines
}

fn sites(
    report: &Report,
    processes: &[usize],
    most: usize,
    stacks: &mut Stacks,
) -> Vec<(Option<usize>, u64, u64, usize)> {
    let mut lines = HashMap::new();
    for &process in processes {
        for used in &report.processes[process].gpus {
            let at_end = by_line(&used.live_holders);
            for (line, (bytes, stack)) in by_line(&used.peak_holders) {
                let (_, peak, live, users) = lines.entry(line).or_insert((stack, 0, 0, Vec::new()));
                *peak = bytes.max(*peak);
                *live = at_end.get(&line).map_or(0, |found| found.0).max(*live);
                users.push(process);
            }
        }
    }
    let mut lines = Vec::from_iter(lines.into_values());
    lines.sort_by_key(|&(stack, peak, ..)| {
        let frame = stack.and_then(|stack| stack.user_frame());
        (
            Reverse(peak),
            frame.map(|frame| (&frame.file, frame.line, frame.offset)),
        )
    });
    let row = |(stack, peak, live, users): (_, _, _, Vec<usize>)| {
        (stacks.add(stack), peak, live, distinct(users).len())
    };
    lines.into_iter().take(most).map(row).collect()
}
