//! The trace file. Only the writer thread touches it.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use gpuwatch_trace::settings;

use crate::sys::{self, file_identity};

/// Disk space is claimed this far ahead, so that a disk that fills leaves room to say so.
const AHEAD_BYTES: u64 = 64 << 10;

/// The longest that a last note can be.
const NOTE_BYTES: usize = 256;

pub struct TraceFile {
    /// Never closed: in a shared descriptor table, the number may be the program's by now.
    file: ManuallyDrop<File>,
    identity: Option<(u64, u64)>,
    path: PathBuf,
    size: u64,
    /// The start of a line far enough from the end that a note fits in place of the rest.
    fallback: u64,
    first_line: u64,
    claimed: u64,
    /// Whether provisional lines follow the `size` bytes that stay.
    has_tail: bool,
    disk_is_full: bool,
}

/// Moves a descriptor away from the low numbers, which programs expect to get, `dup2` over and print to.
fn out_of_the_way(file: File) -> File {
    let high = sys::limit(libc::RLIMIT_NOFILE).unwrap_or(1024).min(1024) / 8 * 7;
    // SAFETY: the descriptor is open, and the copy is ours alone.
    unsafe {
        match libc::fcntl(file.as_raw_fd(), libc::F_DUPFD_CLOEXEC, high.max(3) as i32) {
            ..0 => file,
            copy => File::from_raw_fd(copy),
        }
    }
}

/// Tells readers in any PID namespace that the writer lives. A forked child does not inherit this
/// sort of lock. Where the file system has none, readers go by the heartbeat.
fn lock(file: &File) {
    // SAFETY: the request is plain data and outlives the call, and the descriptor is open.
    unsafe {
        let mut request: libc::flock = std::mem::zeroed();
        request.l_type = libc::F_WRLCK as _;
        (request.l_start, request.l_len) = (settings::LOCKED_BYTE as _, 1);
        libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &raw const request);
    }
}

impl TraceFile {
    pub fn create(directory: &Path, name: &str) -> io::Result<Self> {
        // SAFETY: `geteuid` has no preconditions.
        settings::check_links(directory, unsafe { libc::geteuid() })?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory)?;
        let path = directory.join(name);
        // `create_new` follows no link, and never takes over a file.
        let file = OpenOptions::new()
            .append(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)?;
        let file = out_of_the_way(file);
        lock(&file);
        Ok(Self {
            identity: file_identity(file.as_raw_fd()),
            file: ManuallyDrop::new(file),
            path,
            size: 0,
            fallback: 0,
            first_line: 0,
            claimed: 0,
            has_tail: false,
            disk_is_full: false,
        })
    }

    fn check_is_ours(&self) -> io::Result<()> {
        if file_identity(self.file.as_raw_fd()) != self.identity {
            return Err(io::Error::other(
                "the program closed the trace's descriptor",
            ));
        }
        Ok(())
    }

    /// Opens the same file again, after the program has closed or replaced our descriptor.
    fn reopen(&mut self) -> Option<()> {
        let mut options = OpenOptions::new();
        options
            .append(true)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
        let file = out_of_the_way(options.open(&self.path).ok()?);
        (file_identity(file.as_raw_fd()) == self.identity).then(|| {
            lock(&file);
            self.file = ManuallyDrop::new(file)
        })
    }

    /// Writes the line that says that recording stopped, in place of the last few if need be. Where
    /// nothing can be written, the last line is cut short: a damaged end is not taken for a kill.
    pub fn write_last(&mut self, line: &[u8]) {
        let limit = sys::limit(libc::RLIMIT_FSIZE).unwrap_or(u64::MAX);
        if self.write(line).is_ok() || self.check_is_ours().is_err() {
            return;
        }
        let has_room = self.fallback > 0 && self.fallback + line.len() as u64 <= limit;
        if has_room && self.file.set_len(self.fallback).is_ok() {
            self.size = self.fallback;
            if self.write(line).is_ok() {
                return;
            }
        }
        if self.size > self.first_line {
            // A kill cuts a file at the end of a page, and that size is even.
            let _ = self.file.set_len((self.size - 3) | 1);
        }
    }

    /// Puts lines at the end, in place of the last such. The next write removes them.
    pub fn write_provisional(&mut self, lines: &[u8]) -> io::Result<()> {
        let settled = (self.size, self.fallback);
        self.write(lines)?;
        ((self.size, self.fallback), self.has_tail) = (settled, true);
        Ok(())
    }

    /// Appends whole lines, or nothing.
    pub fn write(&mut self, lines: &[u8]) -> io::Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        self.check_is_ours()
            .or_else(|error| self.reopen().ok_or(error))?;
        if std::mem::take(&mut self.has_tail) {
            self.file.set_len(self.size)?;
            self.claimed = self.size;
        }
        let end = self.size + lines.len() as u64;
        if sys::limit(libc::RLIMIT_FSIZE).is_some_and(|limit| end > limit) {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        if end + AHEAD_BYTES > self.claimed && !self.disk_is_full {
            self.claim(end + 2 * AHEAD_BYTES);
        }
        self.file.write_all(lines).inspect_err(|_| {
            if self.check_is_ours().is_ok() {
                let _ = self.file.set_len(self.size);
            }
        })?;
        if let Some(head) = lines.len().checked_sub(NOTE_BYTES) {
            let newline = lines[..head].iter().rposition(|&byte| byte == b'\n');
            self.fallback = self.size + newline.map_or(0, |at| at as u64 + 1);
        }
        if self.size == 0 {
            self.first_line = end;
        }
        self.size = end;
        Ok(())
    }

    /// Not every file system can claim space. The free-space floor is what protects those.
    fn claim(&mut self, up_to: u64) {
        let (start, length) = (self.size as i64, (up_to - self.size) as i64);
        // SAFETY: the descriptor is open and ours.
        let result = unsafe {
            libc::fallocate(
                self.file.as_raw_fd(),
                libc::FALLOC_FL_KEEP_SIZE,
                start,
                length,
            )
        };
        self.disk_is_full = result != 0
            && matches!(
                io::Error::last_os_error().raw_os_error(),
                Some(libc::ENOSPC | libc::EDQUOT)
            );
        self.claimed = up_to;
    }

    /// Gives back the space that was claimed and not used.
    pub fn trim(&mut self) {
        if self.check_is_ours().is_ok() {
            let _ = self.file.set_len(self.size);
        }
    }

    /// Removes a file that did not even get its first line.
    pub fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn disk_is_full(&self) -> bool {
        self.disk_is_full
    }

    pub fn is_below_floor(&self) -> bool {
        sys::space(&self.path).is_some_and(|(total, free)| settings::is_nearly_full(total, free))
    }

    pub fn is_deleted(&self) -> bool {
        self.check_is_ours().is_ok() && self.file.metadata().is_ok_and(|file| file.nlink() == 0)
    }
}
