//! Writes the traces of a made-up torchrun job of any size, with the recorder's own writer.

#![forbid(unsafe_code)]

mod journal;
mod node;
mod program;
mod rank;

use std::path::PathBuf;
use std::process::ExitCode;

const USAGE: &str = "\
usage: generate-traces DIRECTORY [OPTION VALUE]...

  --ranks N        ranks in the job (8)
  --nodes N        nodes, each with a subfolder and a clock of its own (one for 8 ranks)
  --seconds N      how long the job trains (300)
  --megabytes N    train until the traces have this size in all, in place of --seconds
  --resume WAY     `cpu` (default), or `gpu`: every rank loads a checkpoint onto its node's GPU 0
  --stray RANK     this rank also opens a context on the next GPU, at monitor.py:17
  --leak RANK      this rank keeps a tensor from every step, at train.py:131
  --killed RANK    this rank's trace stops without its last line
  --missing RANK   this rank leaves no trace";

/// The job to write.
#[derive(Default)]
pub struct Job {
    pub directory: PathBuf,
    pub ranks: u32,
    pub nodes: u32,
    pub seconds: u64,
    pub megabytes: Option<u64>,
    pub resume_on_gpu: bool,
    pub stray: Option<u32>,
    pub leak: Option<u32>,
    pub killed: Option<u32>,
    pub missing: Option<u32>,
}

impl Job {
    fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Self, String> {
        let directory = arguments.next().filter(|word| !word.starts_with('-'));
        let mut job = Self {
            directory: directory.ok_or("name a directory")?.into(),
            ranks: 8,
            seconds: 300,
            ..Self::default()
        };
        while let Some(option) = arguments.next() {
            let value = arguments.next().ok_or(format!("{option} needs a value"))?;
            let number = || {
                let parsed = value.parse::<u32>();
                parsed.map_err(|_| format!("{option} needs a number, not {value:?}"))
            };
            match (option.as_str(), value.as_str()) {
                ("--ranks", _) => job.ranks = number()?,
                ("--nodes", _) => job.nodes = number()?,
                ("--seconds", _) => job.seconds = number()?.into(),
                ("--megabytes", _) => job.megabytes = Some(number()?.into()),
                ("--resume", "cpu" | "gpu") => job.resume_on_gpu = value == "gpu",
                ("--stray", _) => job.stray = Some(number()?),
                ("--leak", _) => job.leak = Some(number()?),
                ("--killed", _) => job.killed = Some(number()?),
                ("--missing", _) => job.missing = Some(number()?),
                _ => return Err(format!("{option} {value} is not known")),
            }
        }
        if job.nodes == 0 {
            job.nodes = job.ranks.div_ceil(8);
        }
        if job.ranks == 0 || !job.ranks.is_multiple_of(job.nodes) {
            return Err("--ranks must be a positive multiple of --nodes".into());
        }
        let odd = [job.stray, job.leak, job.killed, job.missing];
        match odd.into_iter().flatten().find(|&rank| rank >= job.ranks) {
            Some(rank) => Err(format!("the job has no rank {rank}")),
            None => Ok(job),
        }
    }

    pub fn per_node(&self) -> u32 {
        self.ranks / self.nodes
    }
}

fn main() -> ExitCode {
    let written = Job::parse(std::env::args().skip(1))
        .map_err(|reason| format!("{reason}\n{USAGE}"))
        .and_then(|job| {
            let mut nodes = (0..job.nodes).map(|number| node::Node::new(&job, number));
            (nodes.try_for_each(|node| node.write()))
                .map_err(|error| format!("{}: {error}", job.directory.display()))
        });
    if let Err(reason) = &written {
        eprintln!("generate-traces: {reason}");
    }
    ExitCode::from(if written.is_ok() { 0 } else { 2 })
}
