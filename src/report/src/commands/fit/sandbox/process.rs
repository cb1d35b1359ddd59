//! The process that confines the job, runs it and ends all that it started.
//!
//! It has one thread, and so can make namespaces. The job gets its standard input and its standard
//! error. It ends the job when nobody reads its standard output any more, as happens if `fit` dies.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fs, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};

use super::mirror::Mirror;
use super::namespaces::{self, Doing, check};
use super::{files, landlock, mounts};

/// Files of the shared directory: why the sandbox could not be made, and what looks empty in it.
pub const REFUSED: &str = "refused";
pub const HIDDEN: &str = "hidden";
/// How long the job's other processes get to follow its first.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    Namespaces,
    Landlock,
    None,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Namespaces => "namespaces",
            Self::Landlock => "landlock",
            Self::None => "none",
        }
    }
}

#[derive(Clone, Debug, clap::Args)]
pub struct SandboxArgs {
    #[arg(long, value_enum)]
    kind: Kind,
    /// The one directory whose changes are real
    #[arg(long)]
    shared: PathBuf,
    /// An empty directory for the job's changes
    #[arg(long)]
    store: PathBuf,
    /// The room for what the job writes, as tmpfs takes it
    #[arg(long)]
    size: String,
    #[arg(long)]
    network: bool,
    /// The job's processes talk over TCP
    #[arg(long)]
    ranks: bool,
    /// A mount that does not answer
    #[arg(long)]
    stuck: Vec<PathBuf>,
    /// The job's LD_PRELOAD
    #[arg(long)]
    preload: OsString,
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
}

/// As a shell gives it.
fn code(status: WaitStatus) -> u8 {
    status
        .exit_status()
        .unwrap_or(128 + status.terminating_signal().unwrap_or(0)) as u8
}

/// The directories in which the job is most likely to write. Looking at one has it automounted.
fn wanted(arguments: &SandboxArgs) -> Vec<PathBuf> {
    let variables = env::vars_os()
        .map(|(_, value)| value)
        .filter(|it| it.as_encoded_bytes().starts_with(b"/"));
    let words = arguments.command.iter().map(|word| {
        word.to_string_lossy()
            .rsplit('=')
            .next()
            .unwrap_or("")
            .into()
    });
    let named = variables
        .chain(words)
        .map(PathBuf::from)
        .chain([".", "/var/tmp"].map(PathBuf::from));
    let answers = |path: &PathBuf| !arguments.stuck.iter().any(|it| path.starts_with(it));
    let existing = named.filter(answers).filter_map(|path| {
        let nearest = path.ancestors().take(3).find(|it| it.is_dir())?;
        nearest.canonicalize().ok()
    });
    let is_own = |path: &PathBuf| {
        path.parent().is_some()
            && !["/proc", "/sys", "/dev"]
                .iter()
                .any(|it| path.starts_with(it))
    };
    existing.filter(is_own).collect()
}

fn is_told_to_stop() -> bool {
    let (output, a_moment) = (
        io::stdout(),
        Timespec {
            tv_sec: 0,
            tv_nsec: 10_000_000,
        },
    );
    poll(&mut [PollFd::new(&output, PollFlags::ERR)], Some(&a_moment)).is_ok_and(|ready| ready > 0)
}

/// Runs the job, and collects it and its orphans. Returns its status, or 137 if it was stopped.
fn run_job(arguments: &SandboxArgs, mut command: Command) -> u8 {
    command.env("LD_PRELOAD", &arguments.preload);
    let job = match command.stdout(io::stderr()).process_group(0).spawn() {
        Ok(job) => Pid::from_child(&job),
        Err(error) => {
            eprintln!("cannot run {}: {error}", arguments.command[0].display());
            return 127;
        }
    };
    let mut ended: Option<(u8, Instant)> = None;
    while ended.is_none_or(|(_, at)| at.elapsed() < LINGER) {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) if pid == job => ended = Some((code(status), Instant::now())),
            Ok(Some(_)) => {}
            Ok(None) if !is_told_to_stop() => {}
            _ => break,
        }
    }
    ended.map_or(137, |(status, _)| status)
}

/// Orphans become this process's children, so it ends those until none is left.
fn end_descendants() {
    let parent_of = |pid: &i32| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        stat.rsplit(')')
            .next()?
            .split_whitespace()
            .nth(1)?
            .parse()
            .ok()
    };
    loop {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let children = pids.filter(|pid| parent_of(pid) == Some(std::process::id()));
        children
            .filter_map(Pid::from_raw)
            .for_each(|child| _ = process::kill_process(child, Signal::KILL));
        if process::wait(WaitOptions::empty()).is_err() {
            return;
        }
    }
}

fn as_given(arguments: &SandboxArgs) -> Command {
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    command
}

fn forbid_connections(arguments: &SandboxArgs) -> Result<(), String> {
    landlock::forbid_connections(arguments.ranks, &arguments.command).map_err(|_| {
        "Landlock cannot keep the job off the network (that needs Linux 6.7; --allow-network does without)".into()
    })
}

fn close_on_exec() -> Result<(), String> {
    let (call, flags) = (libc::SYS_close_range, libc::CLOSE_RANGE_CLOEXEC);
    // SAFETY: the call takes no pointer, and no descriptor is closed before an `exec`.
    check(unsafe { libc::syscall(call, 3, u32::MAX, flags) } as i32)
        .doing("keep descriptors from the job")
}

/// The first process of the new PID namespace runs the job. The kernel ends all the rest with it.
fn in_namespaces(arguments: &SandboxArgs, cwd: &Path) -> Result<u8, String> {
    let wanted = wanted(arguments);
    namespaces::enter()?;
    let is_online = !arguments.network && namespaces::leave_network().is_err();
    // SAFETY: this process has one thread, so its child may go on as it likes.
    let child = unsafe { libc::fork() };
    check(child).doing("start the sandbox's first process")?;
    if child > 0 {
        let ended = process::wait(WaitOptions::empty()).doing("wait for the sandbox")?;
        return Ok(ended.map_or(1, |(_, status)| code(status)));
    }
    process::set_parent_process_death_signal(Some(Signal::KILL)).doing("follow the sandbox")?;
    let places = Mirror {
        wanted: &wanted,
        cwd,
        avoided: &arguments.stuck,
    };
    let hidden = files::enter(
        &arguments.store,
        &arguments.shared,
        &arguments.size,
        &places,
    )?;
    let hidden = Vec::from_iter(hidden.iter().map(|path| path.display().to_string()));
    fs::write(arguments.shared.join(HIDDEN), hidden.join("\n")).doing("write the results")?;
    /// Even as root, the job cannot change the mounts.
    const CAP_SYS_ADMIN: libc::c_ulong = 21;
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, CAP_SYS_ADMIN) }).doing("drop privileges")?;
    if is_online {
        forbid_connections(arguments)?;
    }
    close_on_exec()?;
    Ok(run_job(arguments, as_given(arguments)))
}

fn under_landlock(arguments: &SandboxArgs, cwd: &Path) -> Result<Command, String> {
    if !arguments.network {
        forbid_connections(arguments)?;
    }
    landlock::forbid_writes(&[&arguments.store, &arguments.shared])
        .map_err(|_| "Landlock is switched off, or older than that of Linux 6.2")?;
    // The mirror must not take in itself, nor what shows the kernel.
    let mut avoided = Vec::from(["/proc", "/sys", "/dev"].map(PathBuf::from));
    let own = arguments
        .store
        .ancestors()
        .nth(2)
        .unwrap_or(&arguments.store);
    let automounts = mounts::all()
        .doing("list the mounts")?
        .into_iter()
        .filter(|it| it.sort == "autofs");
    avoided.extend(arguments.stuck.iter().cloned().chain([own.to_owned()]));
    let mut wanted = wanted(arguments);
    let is_written = |path: &Path| rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok();
    let is_temporary = |path: &Path| path.starts_with(own) || own.parent() == Some(path);
    wanted.retain(|it| it == cwd || (is_written(it) && !is_temporary(it)));
    avoided.extend(
        automounts
            .map(|it| it.point)
            .filter(|point| !wanted.iter().any(|it| it.starts_with(point))),
    );
    let mirror = Mirror {
        wanted: &wanted,
        cwd,
        avoided: &avoided,
    };
    let command = landlock::in_mirror(&arguments.store, &arguments.command, &mirror)
        .doing("mirror the job's directories")?;
    landlock::ignore_attributes().doing("protect the files' modes")?;
    close_on_exec().map(|()| command)
}

fn run(arguments: &SandboxArgs) -> Result<u8, String> {
    let cwd = env::current_dir().doing("find the current directory")?;
    let command = match arguments.kind {
        Kind::Namespaces => return in_namespaces(arguments, &cwd),
        Kind::Landlock => under_landlock(arguments, &cwd)?,
        Kind::None => as_given(arguments),
    };
    process::set_child_subreaper(Some(process::getpid())).doing("adopt orphans")?;
    let status = run_job(arguments, command);
    end_descendants();
    Ok(status)
}

pub fn sandbox(arguments: &SandboxArgs) -> ExitCode {
    // Ctrl-C is for `fit`, which then stops reading this process's output.
    let _ = process::setsid();
    // SAFETY: this sets no handler. An inherited `SIG_IGN` would discard the job's status.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    ExitCode::from(run(arguments).unwrap_or_else(|problem| {
        let _ = fs::write(arguments.shared.join(REFUSED), problem);
        1
    }))
}
