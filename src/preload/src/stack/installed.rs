//! Finds packages that were installed outside `site-packages`, as by `pip install --target`.
//!
//! An installer leaves a `RECORD` of its files beside them. The user's own code can be in the
//! same folder, so only the names that a `RECORD` lists count.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use crate::sys;

/// A script can lie beside a data set of millions of files.
const MOST_ENTRIES: usize = 10_000;
const MOST_FOLDERS: usize = 4096;
/// What marks a path as the interpreter's or a package's, with no look at the disk.
const USUAL: [&str; 4] = [
    "site-packages",
    "dist-packages",
    "/lib/python3",
    "/lib64/python3",
];

pub fn is_in_usual_place(path: &str) -> bool {
    USUAL.iter().any(|part| path.contains(part))
}

/// For each folder that has been read, the packages and modules that were installed in it.
#[derive(Default)]
pub struct Installed(BTreeMap<PathBuf, BTreeSet<String>>);

fn recorded_names(folder: &Path) -> BTreeSet<String> {
    let (mut records, mut entries) = (Vec::new(), 0);
    sys::each_entry(folder, |name| {
        records.extend(
            name.ends_with(".dist-info")
                .then(|| folder.join(name).join("RECORD")),
        );
        entries += 1;
        entries < MOST_ENTRIES
    });
    let records = records.into_iter().filter(|record| record.is_file());
    let records = records.filter_map(|record| File::open(record).ok());
    let mut names = BTreeSet::new();
    for line in records.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok)) {
        names.extend(line.split(['/', ',']).next().map(str::to_owned));
    }
    names
}

impl Installed {
    pub fn should_read(&self, folder: &Path) -> bool {
        !self.0.contains_key(folder)
            && self.0.len() < MOST_FOLDERS
            && !is_in_usual_place(&folder.to_string_lossy())
    }

    /// Reads a folder from which Python imports. It uses the disk.
    pub fn read(&mut self, folder: &Path) {
        if self.should_read(folder) {
            self.0.insert(folder.to_owned(), recorded_names(folder));
        }
    }

    /// Reads the folders from which a source file can have been imported, and answers for it.
    pub fn look_up(&mut self, file: &str) -> bool {
        if is_in_usual_place(file) || !file.contains('/') {
            return false;
        }
        let above = || Path::new(file).ancestors().skip(1);
        if !above()
            .next()
            .is_some_and(|folder| self.0.contains_key(folder))
        {
            // A package need not have an `__init__.py` at every level.
            let mut plain = 0;
            for folder in above() {
                self.read(folder);
                plain = if folder.join("__init__.py").exists() {
                    0
                } else {
                    plain + 1
                };
                if plain > 2 {
                    break;
                }
            }
        }
        self.contains(file)
    }

    /// Going by the folders that have been read.
    pub fn contains(&self, file: &str) -> bool {
        Path::new(file).ancestors().any(|part| {
            let names = part.parent().and_then(|folder| self.0.get(folder));
            let name = part.file_name().and_then(|name| name.to_str());
            names
                .zip(name)
                .is_some_and(|(names, name)| names.contains(name))
        })
    }
}
