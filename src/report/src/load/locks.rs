//! The locks by which writers show that they are alive, in any PID namespace and however long they
//! are paused. A file system that has no locks shows none.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use gpuwatch_trace::settings::LOCKED_BYTE;
use rustix::fs::{FlockOperation, flock};
use rustix::process::{Flock, FlockType, fcntl_getlk};

use super::file::open;

const RUN_LOCK: &str = ".in-progress";

/// Whether a recorder is writing this trace.
pub(super) fn has_writer(trace: &Path) -> bool {
    let wanted = Flock {
        start: LOCKED_BYTE,
        length: 1,
        ..FlockType::ReadLock.into()
    };
    open(trace).is_ok_and(|file| matches!(fcntl_getlk(file, &wanted), Ok(Some(_))))
}

/// Marks a directory as that of a command which may yet start more jobs, or report on them.
pub struct RunLock {
    path: PathBuf,
    _file: File,
}

impl RunLock {
    pub fn take(directory: &Path) -> io::Result<Self> {
        let path = directory.join(RUN_LOCK);
        let file = File::create_new(&path)?;
        // Where that fails, so does the test in `is_held`, and the file alone counts.
        let _ = flock(&file, FlockOperation::LockExclusive);
        Ok(Self { path, _file: file })
    }

    pub fn is_held(directory: &Path) -> bool {
        let lock = open(&directory.join(RUN_LOCK));
        lock.is_ok_and(|file| flock(file, FlockOperation::NonBlockingLockShared).is_err())
    }

    /// Removes the file that a killed command left.
    pub fn clear(directory: &Path) {
        if !Self::is_held(directory) {
            let _ = fs::remove_file(directory.join(RUN_LOCK));
        }
    }
}

impl Drop for RunLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
