//! The sandbox for machines without user namespaces, such as Ubuntu 24.04 and most containers.
//!
//! Landlock keeps the job from writing anywhere but in a mirror of its directories. It cannot
//! redirect a path, so the job is started in the mirror and its arguments are made to point there.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use landlock::{
    ABI, AccessFs, AccessNet, CompatLevel, Compatible, NetPort, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, Scope, path_beneath_rules,
};

use super::mirror::Mirror;

/// Loaders hand their batches over in `/dev/shm`.
const ALSO_WRITTEN: [&str; 5] = [
    "/dev/null",
    "/dev/zero",
    "/dev/shm",
    "/dev/pts",
    "/dev/ptmx",
];
/// The job's Python keeps off what `/dev/shm` had before. An environment holds only so many names.
const MOST_GUARDED: usize = 1000;
/// Those that PyTorch's launchers pick, and those that Linux gives out by itself.
const PORTS_OF_RANKS: [std::ops::RangeInclusive<u16>; 2] = [29400..=29599, 32768..=60999];

/// Landlock knows ports and no addresses, so ranks get those that they reach each other on.
pub fn forbid_connections(has_ranks: bool, words: &[OsString]) -> Result<(), RulesetError> {
    let asked = env::var_os("MASTER_PORT");
    let named = words.iter().chain(&asked).filter_map(|word| {
        let port = word.to_str()?.rsplit([':', '=']).next()?.parse().ok();
        port.filter(|&port| port >= 10_000)
    });
    let ports = PORTS_OF_RANKS.into_iter().flatten().chain(named);
    let rules = ports
        .filter(|_| has_ranks)
        .map(|port| Ok::<_, RulesetError>(NetPort::new(port, AccessNet::ConnectTcp)));
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessNet::ConnectTcp)?
        .create()?
        .add_rules(rules)?
        .restrict_self()
        .map(drop)
}

/// Where the kernel can, this also keeps the job from other programs' sockets and processes.
pub fn forbid_writes(but: &[&Path]) -> Result<(), RulesetError> {
    let allowed = but.iter().copied().chain(ALSO_WRITTEN.map(Path::new));
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_write(ABI::V3))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_write(ABI::V9))?
        .scope(Scope::Signal | Scope::AbstractUnixSocket)?
        .create()?
        .add_rules(path_beneath_rules(allowed, AccessFs::from_write(ABI::V9)))?
        .restrict_self()
        .map(drop)
}

/// Landlock lets a file's mode, owner and times be changed. These calls now succeed and do nothing.
pub fn ignore_attributes() -> io::Result<()> {
    const SYS_FCHMODAT2: libc::c_long = 452;
    #[rustfmt::skip]
    let calls = [
        libc::SYS_fchmod, libc::SYS_fchmodat, SYS_FCHMODAT2, libc::SYS_fchown, libc::SYS_fchownat,
        libc::SYS_utimensat, libc::SYS_setxattr, libc::SYS_lsetxattr, libc::SYS_fsetxattr,
        libc::SYS_removexattr, libc::SYS_lremovexattr, libc::SYS_fremovexattr,
        #[cfg(target_arch = "x86_64")] libc::SYS_chmod,
        #[cfg(target_arch = "x86_64")] libc::SYS_chown,
        #[cfg(target_arch = "x86_64")] libc::SYS_lchown,
    ];
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let answer = |action| step(libc::BPF_RET | libc::BPF_K, action, 0);
    let mut filter = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for call in calls {
        let is_it = step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, call as u32, 1);
        filter.extend([is_it, answer(libc::SECCOMP_RET_ERRNO)]);
    }
    filter.push(answer(libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    // SAFETY: the program describes the filter, and both outlive the call.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Builds the mirror in `store`, and returns the job's command as it runs there.
pub fn in_mirror(store: &Path, words: &[OsString], mirror: &Mirror) -> io::Result<Command> {
    let (root, temporary) = (store.join("root"), store.join("tmp"));
    [&root, &temporary]
        .into_iter()
        .try_for_each(fs::create_dir)?;
    mirror.make(Path::new("/"), &root, Path::new("/"))?;
    let inside = |path: &Path| -> PathBuf { root.join(path.strip_prefix("/").unwrap_or(path)) };
    let redirect = |word: &OsStr| -> OsString {
        let text = word.to_str().unwrap_or_default();
        let (option, path) = text.split_at(text.find("=/").map_or(0, |at| at + 1));
        match mirror
            .wanted
            .iter()
            .any(|it| Path::new(path).starts_with(it))
        {
            true => [option.as_ref(), inside(path.as_ref()).as_os_str()].join(OsStr::new("")),
            false => word.to_owned(),
        }
    };
    let is_for_writing = |name: &OsStr| {
        let name = name.to_string_lossy();
        ["HOME", "HF_HOME", "TORCH_HOME", "PWD"].contains(&&*name) || name.contains("CACHE")
    };
    let variables = env::vars_os().filter(|(name, _)| is_for_writing(name));
    let shared = fs::read_dir("/dev/shm").into_iter().flatten().flatten();
    let shared = shared
        .take(MOST_GUARDED)
        .map(|it| it.path().into_os_string());
    let mut command = Command::new(&words[0]);
    command
        .args(words[1..].iter().map(|word| redirect(word)))
        .envs(variables.map(|(name, value)| (name, redirect(&value))))
        .env(
            "GPUWATCH_FIT_SHARED",
            Vec::from_iter(shared).join(OsStr::new("\n")),
        )
        .env("TMPDIR", temporary)
        .current_dir(inside(mirror.cwd));
    Ok(command)
}
