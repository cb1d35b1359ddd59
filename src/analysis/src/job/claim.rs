//! What a process's variables and title say about its place in a job.

use gpuwatch_trace::ProcessInfo;

use crate::Trace;
use crate::words::file_name;

/// Who gave a process its rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    /// `RANK`: torchrun, Accelerate, DeepSpeed, Ray Train or the program itself.
    Rank,
    /// `LOCAL_RANK` alone, as Lightning sets it.
    LocalRank,
    Mpi,
    Slurm,
    /// The process's title, as vLLM and SGLang set it.
    Title,
}

/// The rank that a process has been given, or has inherited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Claim {
    pub source: Source,
    pub rank: Option<u32>,
    pub local: Option<u32>,
    /// The node's number, where only a local rank is stated.
    pub node: Option<u32>,
    pub world: Option<u32>,
}

/// Variables on which all ranks of one launch agree, on every node.
const LAUNCH_VARIABLES: &[&str] = &[
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "PMI_KVSNAME",
    "PMI_JOBID",
    "RAY_JOB_ID",
];

/// Programs that start unrelated jobs, and whose end is no job's end.
const BYSTANDERS: &[&str] = &[
    "sh",
    "bash",
    "dash",
    "zsh",
    "fish",
    "ksh",
    "csh",
    "tcsh",
    "ash",
    "sshd",
    "sshd-session",
    "tmux: server",
    "screen",
    "login",
    "systemd",
    "init",
    "tini",
    "docker-init",
    "dumb-init",
    "cron",
    "su",
    "sudo",
    "nohup",
    "setsid",
    "env",
    "time",
    "timeout",
    "numactl",
    "unshare",
];

fn number(trace: &Trace, names: &[&str]) -> Option<u32> {
    names
        .iter()
        .find_map(|name| trace.var(name)?.trim().parse().ok())
}

impl Claim {
    pub fn of(trace: &Trace) -> Option<Self> {
        let stated = |source, rank: &[&str], local: &[&str], world: &[&str]| {
            let rank = Some(number(trace, rank)?);
            let (local, world) = (number(trace, local), number(trace, world));
            Some(Self {
                source,
                rank,
                local,
                node: None,
                world,
            })
        };
        let mpi = stated(
            Source::Mpi,
            &["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"],
            &[
                "OMPI_COMM_WORLD_LOCAL_RANK",
                "MPI_LOCALRANKID",
                "SLURM_LOCALID",
            ],
            &["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"],
        );
        // A batch script has `SLURM_PROCID` and the job's task count, and is not one of the tasks.
        let in_step = trace
            .var("SLURM_STEP_ID")
            .or(trace.var("SLURM_STEPID"))
            .is_some();
        let slurm = stated(
            Source::Slurm,
            &["SLURM_PROCID"],
            &["SLURM_LOCALID"],
            &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        )
        .map(|claim| Self {
            world: claim.world.filter(|_| in_step || claim.rank > Some(0)),
            ..claim
        });
        let scheduler = mpi.or(slurm);
        let local = number(trace, &["LOCAL_RANK"]).map(|local| Self {
            source: Source::LocalRank,
            rank: None,
            local: Some(local),
            node: number(trace, &["NODE_RANK", "GROUP_RANK"]),
            world: number(trace, &["WORLD_SIZE"]),
        });
        // Programs often copy the scheduler's local rank into `LOCAL_RANK`.
        let copied = |local: &Self| {
            scheduler.is_some_and(|outer| {
                outer.local == local.local
                    && outer.world > Some(1)
                    && local.world.is_none_or(|world| outer.world == Some(world))
            })
        };
        stated(Source::Rank, &["RANK"], &["LOCAL_RANK"], &["WORLD_SIZE"])
            .map(|claim| match scheduler {
                Some(outer) if outer.rank == claim.rank => Self {
                    local: claim.local.or(outer.local),
                    ..claim
                },
                _ => claim,
            })
            .or(local.filter(|local| !copied(local)))
            .or_else(|| Self::from_title(trace))
            .or(scheduler)
    }

    /// Such as `VLLM::Worker_TP1`. With other kinds of parallelism the number is not the rank.
    fn from_title(trace: &Trace) -> Option<Self> {
        let title = trace.header.command.first()?;
        let (before, after) = title.split_once("::")?.1.split_once("_TP")?;
        let rank = after
            .trim()
            .parse()
            .ok()
            .filter(|_| !before.contains('_'))?;
        Some(Self {
            source: Source::Title,
            rank: Some(rank),
            local: None,
            node: None,
            world: None,
        })
    }

    /// Equal for two processes of a node that claim the same place.
    pub fn place(self) -> (u32, u32) {
        match self.rank {
            Some(rank) => (u32::MAX, rank),
            None => (self.node.unwrap_or(0), self.local.unwrap_or(0)),
        }
    }
}

/// The title that a server such as vLLM or Ray has given a process in place of its command line.
pub(crate) fn title(command: &[String]) -> Option<&str> {
    command
        .first()
        .map(String::as_str)
        .filter(|word| word.contains("::"))
}

/// The numbers in a title such as `VLLM::Worker_PP1_TP0`. Ranks are in the order of these.
pub(crate) fn title_numbers(trace: &Trace) -> Vec<u32> {
    let parts = title(&trace.header.command)
        .into_iter()
        .flat_map(|title| title.split('_'));
    parts
        .filter_map(|part| part.get(1..)?.strip_prefix('P')?.parse().ok())
        .collect()
}

/// The name that the user gave the run.
pub(crate) fn run_name(trace: &Trace) -> Option<&str> {
    trace.var("GPUWATCH_RUN").filter(|name| !name.is_empty())
}

/// The name that the launcher gave the run.
pub(crate) fn launcher_id(trace: &Trace) -> Option<String> {
    let elastic = trace
        .var("TORCHELASTIC_RUN_ID")
        .filter(|id| !matches!(*id, "none" | ""));
    match (trace.var("SLURM_JOB_ID"), trace.var("SLURM_STEP_ID")) {
        (Some(job), Some(step)) => Some(format!("slurm-{job}.{step}")),
        (Some(job), None) => Some(format!("slurm-{job}")),
        _ => elastic.map(str::to_owned),
    }
}

/// What the ranks of one launch have in common. Empty if nothing names the launch.
pub(crate) fn signature(trace: &Trace) -> Vec<(&'static str, &str)> {
    let names = LAUNCH_VARIABLES
        .iter()
        .chain(&["GPUWATCH_RUN", "WORLD_SIZE"]);
    names
        .filter_map(|&name| Some((name, trace.var(name)?)))
        .collect()
}

/// The launcher that a command line runs, if it is one that starts and restarts ranks.
pub(crate) fn launcher_in(command: &[String]) -> Option<&'static str> {
    command
        .iter()
        .take(4)
        .find_map(|argument| match file_name(argument) {
            "torchrun" | "torch.distributed.run" | "torch.distributed.launch" => Some("torchrun"),
            "accelerate" | "accelerate-launch" | "accelerate.commands.launch" => Some("Accelerate"),
            "deepspeed" | "deepspeed.launcher.launch" => Some("DeepSpeed"),
            _ => None,
        })
}

/// The launcher of a rank, by name.
pub(crate) fn launcher_of(trace: &Trace) -> Option<&'static str> {
    let ancestors = &trace.header.ancestors;
    let named = ancestors
        .iter()
        .take(3)
        .find_map(|ancestor| launcher_in(&ancestor.command));
    let title = trace.header.command.first().map_or("", String::as_str);
    let source = Claim::of(trace).map(|claim| claim.source);
    let in_lightning = |stack: &std::sync::Arc<crate::Stack>| {
        let packages = [
            "/pytorch_lightning/",
            "/lightning/pytorch/",
            "/lightning/fabric/",
        ];
        let mut files = stack.python.iter().map(|frame| frame.path());
        files.any(|file| packages.iter().any(|package| file.contains(package)))
    };
    named.or(match source {
        _ if trace.var("TORCHELASTIC_RUN_ID").is_some() => Some("torchrun"),
        _ if trace.spawn_index.is_some() => Some("mp.spawn"),
        _ if title.starts_with("ray::") => Some("Ray"),
        _ if title.starts_with("VLLM::") => Some("vLLM"),
        Some(Source::Mpi) => Some("MPI"),
        Some(Source::LocalRank) | None if trace.stacks().any(in_lightning) => Some("Lightning"),
        Some(Source::Slurm) => Some("SLURM"),
        _ => launcher_in(&trace.header.command),
    })
}

pub(crate) fn is_bystander(process: &ProcessInfo) -> bool {
    // A script with a `#!` line has its own name, and its shell's command line.
    let program = process
        .command
        .first()
        .map(|program| file_name(program).trim_start_matches('-'));
    [process.name.as_deref(), program]
        .into_iter()
        .flatten()
        .any(|name| BYSTANDERS.contains(&name))
}

/// Whether a process is a copy of its parent's program, by `fork` or `multiprocessing`.
pub(crate) fn is_offspring(trace: &Trace) -> bool {
    let own = &trace.header.command;
    let forked = trace.header.ancestors.first().is_some_and(|parent| {
        parent.command.len() >= own.len().clamp(1, 2) && own.starts_with(&parent.command)
    });
    forked
        || trace.spawn_index.is_some()
        || own
            .iter()
            .any(|argument| argument.starts_with("from multiprocessing."))
        || title(own).is_some()
}
