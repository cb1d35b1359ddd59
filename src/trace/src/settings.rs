//! The recorder's own settings and limits, which `gpuwatch run` and the doctor must agree with.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The variable that turns recording off, and its values.
pub const SWITCH: &str = "GPUWATCH";
pub const OFF: &[&str] = &["off", "0", "false", "no"];
pub const ON: &[&str] = &["on", "1", "true", "yes"];

pub const DIRECTORY: &str = "GPUWATCH_DIR";
pub const DEFAULT_DIRECTORY: &str = "trace";
pub const GUARD: &str = "GPUWATCH_GUARD";
pub const CENSUS: &str = "GPUWATCH_CENSUS";
pub const ARGUMENTS: &str = "GPUWATCH_ARGUMENTS";
pub const MAX_MB: &str = "GPUWATCH_MAX_MB";

/// The longest silence of a live process.
pub const HEARTBEAT_MS: u64 = 5000;

/// The byte of a trace that its recorder keeps locked. It lies past any end, as some file systems
/// let nobody read what is locked.
pub const LOCKED_BYTE: u64 = 1 << 48;

/// Whether a variable's value is one of some words, in any case.
pub fn is_one_of(value: &[u8], words: &[&str]) -> bool {
    let value = value.trim_ascii();
    words
        .iter()
        .any(|word| value.eq_ignore_ascii_case(word.as_bytes()))
}

/// Whether a file system has too little room left for history: 128 MiB, or 2% of a smaller one.
pub fn is_nearly_full(total_bytes: u64, free_bytes: u64) -> bool {
    free_bytes < (total_bytes / 50).min(128 << 20)
}

/// Refuses a trace directory behind a link that someone other than `user` could have planted.
pub fn check_links(directory: &Path, user: u32) -> io::Result<()> {
    let is_foreign = |link: Metadata| link.is_symlink() && ![0, user].contains(&link.uid());
    let is_shared = |parent: &Path| parent.metadata().is_ok_and(|it| it.mode() & 0o022 != 0);
    // Without its trailing slash, which would make the kernel follow the last link.
    for path in directory.components().as_path().ancestors() {
        if path.symlink_metadata().is_ok_and(is_foreign) && path.parent().is_some_and(is_shared) {
            let problem = format!("{} is a symbolic link of another user's", path.display());
            return Err(io::Error::other(problem));
        }
    }
    Ok(())
}
