//! A view of the machine's files in which every change is kept in memory, and lost at the end.
//!
//! Without privilege a directory can be overlaid only if nothing is mounted below it. So the tree
//! is rebuilt as far down as there are mounts, and each directory beyond gets an overlay of its own.
//! Sockets, pipes and devices do not work through an overlay, and are not carried over otherwise.
//! Where an overlay cannot be made or written, the directory is read-only or has a `mirror`.

use std::collections::BTreeSet;
use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::mount::{mount, mount_bind, mount_bind_recursive, mount_change, unmount};

use super::mirror::Mirror;
use super::mounts::{self, Mount};
use super::namespaces::{Doing, check};

const DEVICES: [&str; 5] = ["null", "zero", "full", "random", "urandom"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

fn mount_new(sort: &str, at: &Path, options: &str) -> io::Result<()> {
    let options = CString::new(options)?;
    Ok(mount(
        sort,
        at,
        sort,
        MountFlags::empty(),
        options.as_c_str(),
    )?)
}

fn bind_read_only(from: &Path, at: &Path) -> io::Result<()> {
    /// `struct mount_attr`, with `MOUNT_ATTR_RDONLY` to set.
    const READ_ONLY: [u64; 4] = [1, 0, 0, 0];
    mount_bind_recursive(from, at)?;
    let (path, size) = (
        CString::new(at.as_os_str().as_bytes())?,
        size_of_val(&READ_ONLY),
    );
    let (call, flags) = (libc::SYS_mount_setattr, libc::AT_RECURSIVE);
    // SAFETY: the path is a C string, and the pointer and size describe the attributes.
    check(unsafe {
        libc::syscall(
            call,
            libc::AT_FDCWD,
            path.as_ptr(),
            flags,
            READ_ONLY.as_ptr(),
            size,
        )
    } as i32)
}

/// It works in the store, a file system in memory that has the new root and every overlay's changes.
struct Builder<'a> {
    mounts: Vec<Mount>,
    places: &'a Mirror<'a>,
    /// The directory for results, which must have a place in the new root.
    shared: &'a Path,
    overlays: usize,
    read_only: Vec<PathBuf>,
    hidden: Vec<PathBuf>,
}

fn in_root(path: &Path) -> PathBuf {
    Path::new("root").join(path.strip_prefix("/").unwrap_or(path))
}

impl Builder<'_> {
    /// Its changes are kept in `changes`.
    fn overlay(&mut self, folder: &Path, changes: &str) -> io::Result<()> {
        self.overlays += 1;
        let [lower, upper, work] =
            ["lower", "upper", "work"].map(|it| format!("{changes}/{it}{}", self.overlays));
        symlink(folder, &lower)?;
        [&upper, &work].iter().try_for_each(fs::create_dir)?;
        // The kernel cannot copy up another user's directory, such as one above the user's own.
        for within in self
            .wanted()
            .filter_map(|path| path.strip_prefix(folder).ok())
        {
            fs::create_dir_all(Path::new(&upper).join(within))?;
        }
        let options = format!("lowerdir={lower},upperdir={upper},workdir={work},userxattr");
        mount_new("overlay", &in_root(folder), &options)
    }

    fn wanted(&self) -> impl Iterator<Item = &Path> {
        self.places
            .wanted
            .iter()
            .map(PathBuf::as_path)
            .chain([self.shared])
    }

    /// What it has not mounted by now, it cannot mount for the job.
    fn is_automounter(&self, folder: &Path) -> bool {
        let top = self.mounts.iter().rfind(|it| it.point == folder);
        top.is_some_and(|it| it.sort == "autofs")
    }

    fn rebuild(&mut self, folder: &Path) -> io::Result<()> {
        // A directory may be entered though it cannot be listed.
        let listing = (!self.is_automounter(folder)).then(|| fs::read_dir(folder));
        let listed = listing
            .into_iter()
            .flatten()
            .flatten()
            .flatten()
            .map(|it| it.file_name());
        let points = self.mounts.iter().map(|it| it.point.as_path());
        let below = points.chain(self.wanted());
        let known = below.filter_map(|path| {
            path.strip_prefix(folder)
                .ok()?
                .iter()
                .next()
                .map(OsStr::to_owned)
        });
        for name in BTreeSet::from_iter(listed.chain(known)) {
            let (path, copy) = (folder.join(&name), in_root(&folder.join(&name)));
            let has_mounts = self
                .mounts
                .iter()
                .any(|it| it.point.starts_with(&path) && it.point != path);
            let is_own = ["/proc", "/sys", "/dev"]
                .iter()
                .any(|own| path == Path::new(own));
            if is_own
                || self.places.avoided.contains(&path)
                || (self.is_automounter(&path) && !has_mounts)
            {
                fs::create_dir(&copy)?;
                self.hidden.extend((!is_own).then_some(path));
                continue;
            }
            let Ok(about) = fs::symlink_metadata(&path) else {
                continue;
            };
            if about.is_symlink() {
                symlink(fs::read_link(&path)?, &copy)?;
            } else if about.is_file() {
                File::create(&copy)?;
                bind_read_only(&path, &copy)?;
            } else if about.is_dir() {
                fs::create_dir(&copy)?;
                if has_mounts {
                    self.rebuild(&path)?;
                } else if self.overlay(&path, ".").is_err() && fs::read_dir(&path).is_ok() {
                    match bind_read_only(&path, &copy) {
                        Ok(()) => self.read_only.push(path),
                        Err(_) => self.hidden.push(path),
                    }
                }
            }
        }
        Ok(())
    }

    /// Lustre and GPFS take no overlay. On one, the files of a project's group cannot be changed,
    /// as that group has no number in the namespace.
    fn mirror_the_rest(&self) -> io::Result<()> {
        const SETGID: u32 = 0o2000;
        let group = rustix::process::getegid().as_raw();
        let needs_one = |path: &&PathBuf| {
            let is_shared =
                fs::metadata(path).is_ok_and(|it| it.gid() != group && it.mode() & SETGID != 0);
            let is_writable = rustix::fs::access(*path, rustix::fs::Access::WRITE_OK).is_ok();
            is_writable && (is_shared || self.read_only.iter().any(|it| path.starts_with(it)))
        };
        let mut folders = Vec::from_iter(self.places.wanted.iter().filter(needs_one));
        folders.sort();
        folders.dedup_by(|inner, outer| inner.starts_with(outer));
        for (number, folder) in folders.into_iter().enumerate() {
            let (copy, original) = (format!("mirror{number}"), format!("/.originals/{number}"));
            fs::create_dir(&copy)?;
            fs::create_dir_all(in_root(original.as_ref()))?;
            bind_read_only(folder, &in_root(original.as_ref()))?;
            self.places.make(folder, copy.as_ref(), original.as_ref())?;
            if let Ok(within) = self.shared.strip_prefix(folder) {
                fs::create_dir_all(Path::new(&copy).join(within))?;
            }
            mount_bind(&copy, in_root(folder))?;
        }
        Ok(())
    }

    /// Loaders hand their batches over there, so it has room of its own.
    fn shared_memory(&mut self) -> io::Result<()> {
        let folder = Path::new("/dev/shm");
        fs::create_dir("shm")?;
        mount_new("tmpfs", "shm".as_ref(), "size=50%")?;
        if self.overlay(folder, "shm").is_err() {
            self.hidden
                .extend(fs::read_dir(folder).is_ok().then(|| folder.into()));
            mount_new("tmpfs", &in_root(folder), "size=50%")?;
        }
        Ok(())
    }
}

/// There is no GPU among them.
fn devices() -> io::Result<()> {
    let dev = Path::new("root/dev");
    for name in DEVICES {
        File::create(dev.join(name))?;
        mount_bind(Path::new("/dev").join(name), dev.join(name))?;
    }
    DEVICE_LINKS
        .iter()
        .try_for_each(|(name, target)| symlink(target, dev.join(name)))?;
    ["shm", "pts"]
        .iter()
        .try_for_each(|name| fs::create_dir(dev.join(name)))?;
    mount_new("devpts", &dev.join("pts"), "newinstance,ptmxmode=0666")
}

/// Moves this process into the view. Only `shared` stays the machine's own, and `store` is an empty
/// directory. Returns the directories that look empty.
pub fn enter(
    store: &Path,
    shared: &Path,
    size: &str,
    places: &Mirror,
) -> Result<Vec<PathBuf>, String> {
    let mut builder = Builder {
        mounts: mounts::all().doing("list the mounts")?,
        places,
        shared,
        overlays: 0,
        read_only: Vec::new(),
        hidden: Vec::new(),
    };
    let cwd = places.cwd;

    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )
    .doing("make the mounts private")?;
    mount_new("tmpfs", store, &format!("size={size}")).doing("mount a tmpfs")?;
    std::env::set_current_dir(store)
        .and_then(|()| fs::create_dir("root"))
        .doing("make a new root")?;
    mount_bind("root", "root").doing("make a new root")?;
    builder
        .rebuild(Path::new("/"))
        .and_then(|()| builder.mirror_the_rest())
        .doing("copy the file system's layout")?;
    if let Some(folder) = builder.hidden.iter().find(|folder| cwd.starts_with(folder)) {
        return Err(format!(
            "cannot bring {} into the sandbox",
            folder.display()
        ));
    }
    devices()
        .and_then(|()| builder.shared_memory())
        .doing("make /dev")?;
    bind_read_only("/sys".as_ref(), "root/sys".as_ref()).doing("mount /sys")?;
    mount_new("proc", "root/proc".as_ref(), "").doing("mount /proc")?;
    for name in ["sys", "sysrq-trigger", "irq", "bus"] {
        let path = Path::new("root/proc").join(name);
        if path.exists() {
            bind_read_only(&path, &path).doing("protect /proc")?;
        }
    }
    mount_bind(shared, in_root(shared)).doing("share the directory for results")?;

    std::env::set_current_dir("root").doing("enter the new root")?;
    rustix::process::pivot_root(".", ".").doing("enter the new root")?;
    unmount(".", UnmountFlags::DETACH).doing("leave the old root")?;
    std::env::set_current_dir(cwd).doing("return to the current directory")?;
    Ok(builder.hidden)
}
