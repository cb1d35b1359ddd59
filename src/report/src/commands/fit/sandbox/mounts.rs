//! The machine's mounts, and which of them cannot be touched without hanging.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

/// How the names of file systems with a server begin.
const REMOTE: [&str; 10] = [
    "nfs", "cifs", "smb", "fuse", "lustre", "gpfs", "ceph", "beegfs", "afs", "9p",
];
const LONGEST_WAIT: Duration = Duration::from_secs(3);

pub struct Mount {
    pub point: PathBuf,
    pub sort: String,
}

/// The kernel writes a space in a path as `\040`.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (code, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(code.iter().fold(0u8, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

/// Of two at one point, the later is on top.
pub fn all() -> io::Result<Vec<Mount>> {
    let table = fs::read("/proc/self/mounts")?;
    let each = table.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|&byte| byte == b' ').skip(1);
        Some(Mount {
            point: unescape(fields.next()?),
            sort: String::from_utf8_lossy(fields.next()?).into(),
        })
    });
    Ok(each.collect())
}

/// Those whose server does not answer. The threads that ask them end with the program.
pub fn stuck() -> Vec<PathBuf> {
    let is_remote = |mount: &Mount| REMOTE.iter().any(|it| mount.sort.starts_with(it));
    let remote = all().unwrap_or_default().into_iter().filter(is_remote);
    let mut silent = Vec::from_iter(remote.map(|mount| mount.point));
    let (sender, answers) = mpsc::channel();
    for point in silent.clone() {
        let sender = sender.clone();
        let _ = thread::Builder::new().spawn(move || {
            let _ = rustix::fs::statfs(&point);
            sender.send(point)
        });
    }
    drop(sender);
    let deadline = Instant::now() + LONGEST_WAIT;
    while let Ok(point) = answers.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
        silent.retain(|it| *it != point);
    }
    silent
}
