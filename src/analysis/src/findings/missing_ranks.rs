//! `missing-ranks`: ranks of the job left no trace.

use super::{Mistake, Scope, distinct};
use crate::job::claim::launcher_of;
use crate::job::{Job, Proc, ProcId};
use crate::words::{grouped, numbered};
use crate::{End, FindingId, Role, Severity};

/// No job has more ranks; a larger `WORLD_SIZE` means something else.
const LARGEST_WORLD: u32 = 1 << 20;

/// The announced ranks of an attempt that left no trace.
pub(crate) fn missing(job: &Job, members: &[ProcId]) -> Vec<u32> {
    let world = job
        .world_size(members)
        .filter(|&world| world <= LARGEST_WORLD)
        .unwrap_or(0);
    let present: foldhash::HashSet<u32> = members.iter().filter_map(|&id| job[id].serves).collect();
    (0..world).filter(|rank| !present.contains(rank)).collect()
}

/// What the launcher says of the number of ranks on a node.
fn ranks_per_node(proc: &Proc, world: u32) -> Option<u32> {
    let number = |name| proc.trace.var(name)?.parse::<u32>().ok();
    let sizes = [
        "LOCAL_WORLD_SIZE",
        "LOCAL_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "MPI_LOCALNRANKS",
    ];
    let stated = sizes.into_iter().find_map(number);
    stated.or_else(|| world.checked_div(number("SLURM_NNODES")?))
}

pub(super) fn find(scope: Scope, earlier: &[Mistake]) -> Option<Mistake> {
    let missing = missing(&scope, scope.members);
    let launcher = scope.procs().find_map(|(_, proc)| launcher_of(proc.trace));
    if scope.procs().all(|(_, proc)| proc.role == Role::Launcher) {
        let summary = format!("only the launcher ({}) left a trace", launcher?);
        let mut finding = scope.finding(
            FindingId::MissingRanks,
            Severity::Warning,
            &[],
            &[],
            summary,
        );
        finding.say("why", "its ranks have not used CUDA, or ran without LD_PRELOAD, or write to another GPUWATCH_DIR");
        finding.advise("check the ranks' own output, and that nothing between the launcher and them clears the environment", None);
        return Some(finding.into());
    }
    let world = scope
        .world_size(scope.members)
        .filter(|_| !missing.is_empty())?;
    let traced = world - missing.len() as u32;
    let summary = format!(
        "{} left no trace, so this report covers {} of {} ranks",
        numbered("rank", missing.iter().copied()),
        grouped(traced.into()),
        grouped(world.into())
    );
    let ranks = || scope.workers().map(|(_, proc)| proc);
    let per_node = ranks().find_map(|proc| ranks_per_node(proc, world));
    let per_node = per_node.or(ranks()
        .filter_map(|proc| proc.local_rank)
        .max()
        .map(|local| local.saturating_add(1)));
    let nodes_seen = |size: u32| distinct(ranks().filter_map(|proc| Some(proc.rank? / size)));
    let whole_nodes = per_node.filter(|&size| size > 0).is_some_and(|size| {
        let seen = nodes_seen(size);
        missing
            .iter()
            .all(|rank| seen.binary_search(&(rank / size)).is_err())
    });
    // A rank's failure can end the others on its node before they reach CUDA.
    let failed = earlier
        .iter()
        .any(|mistake| mistake.lead().severity == Severity::Error)
        || ranks().any(|proc| proc.exited_badly());
    let cut_short = failed && !whole_nodes;
    let severity = if cut_short {
        Severity::Note
    } else {
        Severity::Warning
    };
    let mut finding = scope.finding(FindingId::MissingRanks, severity, &[], &[], summary);
    let how = match launcher {
        Some("MPI") => "pass them with mpirun -x LD_PRELOAD -x GPUWATCH_DIR",
        Some("SLURM") => "pass them with srun --export=ALL",
        Some("DeepSpeed") => "list them in .deepspeed_env",
        Some("Ray" | "vLLM") => "set them where each Ray node is started, or in runtime_env",
        _ => "set them in each launch command",
    };
    if whole_nodes {
        finding.say("why", "whole nodes seem to be missing: most likely the launcher did not forward LD_PRELOAD to them, or their traces are on their own disks");
        finding.advise(format!("every node needs LD_PRELOAD and GPUWATCH_DIR: {how}. Then gather all nodes' traces under one directory"), None);
    } else {
        let why = match (cut_short, ranks().any(|proc| proc.end == End::Running)) {
            (true, _) => "the job failed, perhaps before every rank had used CUDA",
            (_, true) => {
                "a rank has no trace until it uses CUDA, nor if it runs without LD_PRELOAD"
            }
            _ => {
                "a rank is missing if it never used CUDA, ran without LD_PRELOAD, or wrote its trace elsewhere"
            }
        };
        finding.say("why", why);
        finding.advise(format!("check the job's output for an early error or a line from gpuwatch. Every rank needs LD_PRELOAD and GPUWATCH_DIR: {how}"), None);
    }
    finding.fact("world_size", world);
    finding.fact("traced", traced);
    finding.ranks = missing;
    Some(finding.into())
}
