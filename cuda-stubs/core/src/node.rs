//! One simulated machine: a file that all its processes map, and who among them is alive.
//!
//! A process proves that it lives by locking one byte of the file. The lock hangs on a mapping,
//! not on a descriptor, so it survives a program that closes every descriptor, is not inherited
//! by `fork`, ends at `exec` or death, and means the same in every PID namespace.

use crate::books::{Books, MAX_PROCESSES};
use std::fs::{self, File};
use std::io;
use std::mem::{self, MaybeUninit};
use std::ops::{Deref, DerefMut};
use std::os::fd::AsRawFd;
use std::path::{self, Path, PathBuf};
use std::ptr;

#[repr(C)]
struct Shared {
    mutex: libc::pthread_mutex_t,
    ready: bool,
    books: Books,
}

pub struct Node {
    path: PathBuf,
    shared: *mut Shared,
}

// SAFETY: the mapping is never unmapped, and is reached only under its own mutex.
unsafe impl Send for Node {}
// SAFETY: as for `Send`.
unsafe impl Sync for Node {}

impl Node {
    /// Maps the machine kept in `dir`, making it if it is new.
    pub fn open(dir: &Path) -> Result<Self, String> {
        Self::try_open(dir).map_err(|error| format!("cannot use {}: {error}", dir.display()))
    }

    fn try_open(dir: &Path) -> io::Result<Self> {
        fs::create_dir_all(dir)?;
        let path = path::absolute(dir)?.join("node");
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)?;
        lock_byte(&file, libc::F_OFD_SETLKW, libc::F_WRLCK, MAX_PROCESSES)?;
        match file.metadata()?.len() {
            0 => file.set_len(size_of::<Shared>() as u64)?,
            length if length == size_of::<Shared>() as u64 => {}
            _ => return Err(io::Error::other("its file `node` is from another version")),
        }
        let shared: *mut Shared = map(&file, size_of::<Shared>())?.cast();
        // SAFETY: the mapping is a whole `Shared`, and the file lock keeps other openers out.
        unsafe {
            // The file is sparse: reading ahead would fill megabytes of cache with zeros.
            libc::madvise(shared.cast(), size_of::<Shared>(), libc::MADV_RANDOM);
            if !(*shared).ready {
                let mut attributes = MaybeUninit::uninit();
                let attributes = attributes.as_mut_ptr();
                libc::pthread_mutexattr_init(attributes);
                libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED);
                libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST);
                libc::pthread_mutex_init(&raw mut (*shared).mutex, attributes);
                (*shared).ready = true;
            }
        }
        lock_byte(&file, libc::F_OFD_SETLK, libc::F_UNLCK, MAX_PROCESSES)?;
        Ok(Self { path, shared })
    }

    pub fn lock(&self) -> Locked<'_> {
        // SAFETY: `open` initialised the mutex. If its holder was killed, at worst one figure of
        // that process is half updated, and `reap` drops those from the totals.
        unsafe {
            let mutex = &raw mut (*self.shared).mutex;
            if libc::pthread_mutex_lock(mutex) == libc::EOWNERDEAD {
                libc::pthread_mutex_consistent(mutex);
            }
        }
        Locked(self)
    }

    /// Enters this process in the books, and returns its slot.
    pub fn join(&self, container: u32) -> Result<usize, String> {
        let mut books = self.lock();
        books.reap();
        let slot = books.process_count;
        if slot == MAX_PROCESSES {
            return Err(format!(
                "{MAX_PROCESSES} processes have used this GPUSIM_DIR; use a new one"
            ));
        }
        self.prove_life(slot)
            .map_err(|error| format!("cannot lock {}: {error}", self.path.display()))?;
        books.processes[slot].pid = std::process::id();
        books.processes[slot].container = container;
        books.process_count += 1;
        Ok(slot)
    }

    fn prove_life(&self, slot: usize) -> io::Result<()> {
        let file = File::options().read(true).write(true).open(&self.path)?;
        lock_byte(&file, libc::F_OFD_SETLK, libc::F_WRLCK, slot)?;
        let page = map(&file, 1)?;
        // SAFETY: the page was just mapped, and nothing reads it.
        unsafe { libc::madvise(page, 1, libc::MADV_DONTFORK) };
        Ok(())
    }
}

pub struct Locked<'a>(&'a Node);

impl Locked<'_> {
    /// Gives back the memory of processes that are gone.
    pub fn reap(&mut self) {
        // With no descriptor to spare, everyone counts as alive for now.
        let Ok(file) = File::open(&self.0.path) else {
            return;
        };
        for slot in 0..self.process_count {
            if !self.processes[slot].gone {
                let holder = lock_byte(&file, libc::F_OFD_GETLK, libc::F_RDLCK, slot);
                self.processes[slot].gone = holder.is_ok_and(|kind| kind == libc::F_UNLCK);
            }
        }
        self.recount();
    }
}

impl Deref for Locked<'_> {
    type Target = Books;

    fn deref(&self) -> &Books {
        // SAFETY: the mutex is held.
        unsafe { &(*self.0.shared).books }
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Books {
        // SAFETY: the mutex is held.
        unsafe { &mut (*self.0.shared).books }
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        // SAFETY: this thread locked it.
        unsafe { libc::pthread_mutex_unlock(&raw mut (*self.0.shared).mutex) };
    }
}

fn map(file: &File, length: usize) -> io::Result<*mut libc::c_void> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a new mapping, at an address of the kernel's choice.
    match unsafe {
        libc::mmap(
            ptr::null_mut(),
            length,
            access,
            libc::MAP_SHARED,
            file.as_raw_fd(),
            0,
        )
    } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        address => Ok(address),
    }
}

/// Runs a locking command on one byte, and returns the kind of lock that `fcntl` left in it.
fn lock_byte(file: &File, command: i32, kind: i32, byte: usize) -> io::Result<i32> {
    // SAFETY: `flock` is plain integers.
    let mut lock: libc::flock = unsafe { mem::zeroed() };
    (lock.l_type, lock.l_start, lock.l_len) = (kind as i16, byte as i64, 1);
    // SAFETY: an open descriptor, and the structure that these commands take.
    while unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } != 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(lock.l_type.into())
}
