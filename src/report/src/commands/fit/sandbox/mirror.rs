//! A stand-in for a directory that cannot be overlaid: a tree of its own, with links to the originals.
//!
//! The job can add, replace, rename and remove what is near the directories that it is likely to
//! write in. It cannot write through a link, as the sandbox keeps the originals read-only.

use std::collections::VecDeque;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// How far below a wanted directory the tree goes, and how large it gets.
const DEEPEST: usize = 4;
const MOST_ENTRIES: usize = 20_000;
/// A directory with more entries has data, and is only read.
const MOST_IN_ONE: usize = 1000;
/// Small files below the current directory are copied, so that the job can add to its logs.
const LARGEST_COPY: u64 = 1 << 20;
const MOST_COPIED: u64 = 64 << 20;

pub struct Mirror<'a> {
    pub wanted: &'a [PathBuf],
    pub cwd: &'a Path,
    /// Directories that must not be looked at.
    pub avoided: &'a [PathBuf],
}

impl Mirror<'_> {
    /// Fills `copy`, an empty directory. The job will find the original of `folder` at `original`.
    pub fn make(&self, folder: &Path, copy: &Path, original: &Path) -> io::Result<()> {
        let (mut entries, mut copied) = (0, 0);
        let mut waiting = VecDeque::from([PathBuf::new()]);
        while let Some(within) = waiting.pop_front() {
            let here = folder.join(&within);
            // A directory may be entered though it cannot be listed.
            let listed = fs::read_dir(&here).into_iter().flatten().flatten();
            let below = self
                .wanted
                .iter()
                .filter_map(|it| it.strip_prefix(&here).ok()?.iter().next());
            let names = listed.map(|it| it.file_name()).chain(below.map(Into::into));
            for name in std::collections::BTreeSet::from_iter(names) {
                let part = within.join(name);
                let (path, own) = (folder.join(&part), copy.join(&part));
                let is_avoided = self.avoided.contains(&path);
                entries += 1;
                match (!is_avoided).then(|| fs::symlink_metadata(&path)) {
                    Some(Ok(about)) if about.is_symlink() => symlink(fs::read_link(&path)?, own)?,
                    Some(Ok(about)) if about.is_dir() && self.enters(&path, entries) => {
                        fs::create_dir(own)?;
                        waiting.push_back(part);
                    }
                    Some(Ok(about))
                        if about.is_file()
                            && path.starts_with(self.cwd)
                            && about.len() <= LARGEST_COPY.min(MOST_COPIED - copied)
                            && fs::copy(&path, &own).is_ok() =>
                    {
                        copied += about.len();
                    }
                    _ => symlink(original.join(&part), own)?,
                }
            }
        }
        Ok(())
    }

    fn enters(&self, path: &Path, entries: usize) -> bool {
        let is_near = |it: &PathBuf| {
            path.strip_prefix(it)
                .is_ok_and(|rest| rest.iter().count() <= DEEPEST)
        };
        let is_small = || fs::read_dir(path).is_ok_and(|mut it| it.nth(MOST_IN_ONE).is_none());
        // Environments and repositories are large, and no job writes in them.
        let is_environment = || {
            ["pyvenv.cfg", "conda-meta", "HEAD"]
                .iter()
                .any(|it| path.join(it).exists())
        };
        self.wanted.iter().any(|it| it.starts_with(path))
            || (entries < MOST_ENTRIES
                && self.wanted.iter().any(is_near)
                && is_small()
                && !is_environment())
    }
}
