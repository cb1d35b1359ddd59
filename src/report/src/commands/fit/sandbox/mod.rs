//! Runs a simulated job where it can do no harm, and leaves no process of it behind.
//!
//! This file is `fit`'s side: it picks a kind of sandbox, and starts `process`.

#![allow(unsafe_code)]

mod files;
mod landlock;
mod mirror;
mod mounts;
mod namespaces;
mod process;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use super::options::FitArgs;
use crate::Failure;
use crate::terminal::complain;
use process::Kind;
pub use process::{HIDDEN, REFUSED, SandboxArgs, sandbox};

/// Words of a command that starts ranks, which then talk over TCP.
const LAUNCHERS: [&str; 5] = [
    "torchrun",
    "torch.distributed",
    "accelerate",
    "deepspeed",
    "mpirun",
];

pub struct Sandbox {
    kind: Kind,
    /// Mounts that do not answer.
    stuck: Vec<PathBuf>,
    /// Why namespaces could not be used.
    problem: String,
}

/// What allows namespaces on this machine, going by its settings.
fn remedy() -> String {
    let is = |name, value| {
        fs::read_to_string(format!("/proc/sys/{name}")).is_ok_and(|it| it.trim() == value)
    };
    let program = env::current_exe().unwrap_or_default();
    if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        format!(
            "AppArmor restricts user namespaces here. To allow them for this program, save `profile gpuwatch {} flags=(unconfined) {{ userns, }}` as /etc/apparmor.d/gpuwatch, and run `sudo systemctl reload apparmor`.",
            program.display()
        )
    } else if is("user/max_user_namespaces", "0") {
        "User namespaces are switched off here; an administrator can raise the sysctl user.max_user_namespaces.".into()
    } else {
        "A container must allow user namespaces: with Docker, --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined.".into()
    }
}

impl Sandbox {
    pub fn choose(arguments: &FitArgs) -> Self {
        let (kind, stuck) = match arguments.no_sandbox {
            true => (Kind::None, Vec::new()),
            false => (Kind::Namespaces, mounts::stuck()),
        };
        Self {
            kind,
            stuck,
            problem: String::new(),
        }
    }

    /// Takes the next kind, as this one could not be made.
    pub fn fall_back(&mut self, problem: String) -> Result<(), Failure> {
        if self.kind == Kind::Namespaces {
            (self.kind, self.problem) = (Kind::Landlock, problem);
            complain(&format!(
                "gpuwatch: {}; trying Landlock instead",
                self.problem
            ));
            return Ok(());
        }
        Err(Failure {
            message: format!("this machine allows no sandbox for the job: {}; {problem}", self.problem),
            hints: vec![
                remedy(),
                "A simulated job computes garbage, and could save it over your checkpoints or log it.".into(),
                "If this one writes and sends nothing that matters, go on with --no-sandbox.".into(),
            ],
        })
    }

    pub fn hides_gpus(&self) -> bool {
        self.kind == Kind::Namespaces
    }

    /// `results` is an empty directory of this run's but for `shared`, whose changes are real.
    pub fn command(
        &self,
        arguments: &FitArgs,
        results: &Path,
        shared: &Path,
        preloads: OsString,
        words: Vec<OsString>,
    ) -> io::Result<Command> {
        let store = results.join("s");
        fs::create_dir(&store)?;
        let size = arguments
            .scratch
            .map_or("25%".to_owned(), |bytes| bytes.max(1 << 20).to_string());
        let is_launcher = |word: &OsString| {
            LAUNCHERS
                .iter()
                .any(|it| word.to_string_lossy().contains(it))
        };
        let has_ranks = arguments.gpus > 1 || words.iter().any(is_launcher);
        let mut command = Command::new(env::current_exe()?);
        command
            .args(["sandbox", "--kind", self.kind.name(), "--size", &size])
            .args(["--shared".as_ref(), shared, "--store".as_ref(), &store])
            .args(["--preload".into(), preloads])
            .args(
                self.stuck
                    .iter()
                    .flat_map(|it| ["--stuck".as_ref(), it.as_path()]),
            )
            .args(arguments.allow_network.then_some("--network"))
            .args(has_ranks.then_some("--ranks"))
            .arg("--")
            .args(words)
            .env("GPUWATCH_FIT_SANDBOX", self.kind.name());
        Ok(command)
    }
}
