//! The simulated GPUs: their files, a job's environment on them, and their own books.

use std::env;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpuwatch_analysis::{Card, Rehearsal};
use serde::Deserialize;

use crate::{Failure, library};

/// Each part, and the name that programs ask for. The first two are searched for, and the rest
/// are preloaded, since PyTorch finds its own copies by their paths.
const LIBRARIES: [(&str, &str); 8] = [
    ("driver", "libcuda.so.1"),
    ("nvml", "libnvidia-ml.so.1"),
    ("runtime", "libcudart.so.13"),
    ("cublas", "libcublas.so.13"),
    ("cublaslt", "libcublasLt.so.13"),
    ("cudnn", "libcudnn.so.9"),
    ("nccl", "libnccl.so.2"),
    ("tensors", "libsim_tensors.so"),
];
const SEARCHED: usize = 2;
const BOOKS: &str = "gpusim-books";

macro_rules! python {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("python/", $name)))),*] };
}
const PYTHON: [(&str, &str); 18] = python![
    "sitecustomize.py"
    "gpuwatch_fit/__init__.py" "gpuwatch_fit/batches.py" "gpuwatch_fit/branches.py"
    "gpuwatch_fit/calls.py" "gpuwatch_fit/files.py" "gpuwatch_fit/flow.py"
    "gpuwatch_fit/frameworks.py" "gpuwatch_fit/growth.py" "gpuwatch_fit/loops.py"
    "gpuwatch_fit/notes.py" "gpuwatch_fit/ranks.py" "gpuwatch_fit/source.py"
    "gpuwatch_fit/start.py" "gpuwatch_fit/syntax.py" "gpuwatch_fit/tensors.py"
    "gpuwatch_fit/training.py" "gpuwatch_fit/values.py"
];
const AT_EXIT: (&str, &str) = (
    "gpusim_exit.py",
    include_str!("../../../../../cuda-stubs/python/sitecustomize.py"),
);
/// The simulated cuBLAS takes this many MiB for a handle, which a card's measured overhead includes.
const HANDLE: u64 = 8;

/// The GPUs to simulate.
#[derive(Clone, Copy)]
pub struct Machine {
    /// `None` if it is known only by its size.
    pub name: Option<&'static str>,
    card: Card,
    pub gpus: u32,
    is_unlimited: bool,
}

/// How much memory a run is given.
pub enum Room {
    Card,
    /// Requests are granted though the GPU is full.
    Unlimited,
    /// A larger card, on which remedies are weighed for the usual one.
    Rehearsal(Rehearsal),
}

impl Machine {
    pub fn new(card: Option<&'static Card>, bytes: Option<u64>, gpus: u32) -> Self {
        Self {
            name: card.map(|card| card.name),
            card: card
                .copied()
                .unwrap_or_else(|| Card::sized(bytes.unwrap_or(0) >> 20)),
            gpus,
            is_unlimited: false,
        }
    }

    pub fn capacity(&self) -> u64 {
        self.card.total << 20
    }

    pub fn with(mut self, room: &Room) -> Self {
        match room {
            Room::Card => {}
            Room::Unlimited => self.is_unlimited = true,
            Room::Rehearsal(rehearsal) => self.card.total += rehearsal.lent >> 20,
        }
        self
    }

    pub fn reserved(&self) -> u64 {
        self.card.reserved << 20
    }

    /// Puts a command on this machine, which is kept in `state`.
    fn configure(&self, command: &mut Command, state: &Path) {
        let settings = [
            ("GPUSIM_GPUS", self.gpus.into()),
            ("GPUSIM_MEMORY_MB", self.card.total),
            ("GPUSIM_RESERVED_MB", self.card.reserved),
            ("GPUSIM_CONTEXT_MB", self.card.overhead - HANDLE),
            ("GPUSIM_CONTEXT_SPREAD_MB", 0),
            ("GPUSIM_CONTEXT_GROWTH_MB", 0),
            ("GPUSIM_CAPABILITY", self.card.capability.into()),
            ("GPUSIM_OVERCOMMIT", self.is_unlimited.into()),
        ];
        command
            .envs(settings.map(|(name, value)| (name, value.to_string())))
            .env("GPUSIM_DIR", state);
    }
}

#[derive(Deserialize)]
pub struct Books {
    pub gpus: Vec<BookedGpu>,
    pub refusals: Vec<BookedRefusal>,
    processes: Vec<BookedProcess>,
}

#[derive(Deserialize)]
struct BookedProcess {
    pid: u32,
    gpus: Vec<Account>,
}

#[derive(Deserialize)]
struct Account {
    gpu: usize,
    allocations: u64,
}

impl Books {
    /// The GPU that a process knew by this ordinal. It may have been shown only some.
    pub fn gpu_of(&self, pid: u32, ordinal: usize) -> usize {
        let own = self.processes.iter().filter(|it| it.pid == pid);
        let used = Vec::from_iter(own.flat_map(|it| &it.gpus).filter(|it| it.allocations > 0));
        match used[..] {
            [only] => only.gpu,
            _ => used.get(ordinal).map_or(ordinal, |it| it.gpu),
        }
    }
}

#[derive(Deserialize)]
pub struct BookedGpu {
    pub uuid: String,
    pub peak_bytes: u64,
}

#[derive(Deserialize)]
pub struct BookedRefusal {
    pub bytes: u64,
    pub used_bytes: u64,
}

pub struct Simulator {
    recorder: PathBuf,
    books: PathBuf,
    /// Has the libraries under their real names, for as long as this command runs.
    staged: PathBuf,
}

/// Where the parts are: beside this program as cargo names them, or in a package's own folder
/// under names that no loader and no `ldconfig` takes for a library's.
fn find() -> Result<(PathBuf, [PathBuf; LIBRARIES.len()]), Failure> {
    let beside = library::program_folder().map_err(Failure::new)?;
    let packaged = beside.join("../lib/gpuwatch/simulator");
    let layouts = [(&beside, "libsim_", ".so"), (&packaged, "", ".sim")];
    let each = layouts.map(|(folder, start, end)| {
        (
            folder.join(BOOKS),
            LIBRARIES.map(|(part, _)| folder.join(format!("{start}{part}{end}"))),
        )
    });
    let whole = each
        .into_iter()
        .find(|(books, parts)| parts.iter().chain([books]).all(|it| it.is_file()));
    whole.ok_or_else(|| Failure::new(format!(
        "the simulator is not in {} or {}; install the whole package, or run cargo build --release",
        beside.display(),
        packaged.display()
    )))
}

fn prepend(name: &str, folder: PathBuf) -> OsString {
    let rest = env::var_os(name).filter(|rest| !rest.is_empty());
    Vec::from_iter([folder.into_os_string()].into_iter().chain(rest)).join(":".as_ref())
}

impl Simulator {
    pub fn stage(staged: &Path) -> Result<Self, Failure> {
        let ((books, parts), recorder) = (find()?, library::preloadable().map_err(Failure::new)?);
        let place = staged.display();
        if !library::fits_preload(staged) {
            return Err(Failure::new(format!(
                "LD_PRELOAD cannot hold {place}; set TMPDIR to a plainer path"
            )));
        }
        let make = || -> std::io::Result<()> {
            ["searched", "site-packages", "site-packages/gpuwatch_fit"]
                .iter()
                .try_for_each(|it| fs::create_dir(staged.join(it)))?;
            for (place, (part, (_, name))) in parts.iter().zip(LIBRARIES).enumerate() {
                symlink(
                    part,
                    staged
                        .join(if place < SEARCHED { "searched" } else { "" })
                        .join(name),
                )?;
            }
            // Triton links its launchers with `-lcuda`.
            symlink(&parts[0], staged.join("searched/libcuda.so"))?;
            PYTHON
                .iter()
                .chain([&AT_EXIT])
                .try_for_each(|(name, text)| {
                    fs::write(staged.join("site-packages").join(name), text)
                })
        };
        make().map_err(|error| Failure::new(format!("cannot write in {place}: {error}")))?;
        Ok(Self {
            recorder,
            books,
            staged: staged.to_owned(),
        })
    }

    /// What `LD_PRELOAD` must be. Where real GPUs are in reach, no search is left to chance.
    pub fn preloads(&self, hides_gpus: bool) -> OsString {
        let mut list = library::preload_list(
            &self.recorder,
            &env::var_os("LD_PRELOAD").unwrap_or_default(),
        );
        for (place, (_, name)) in
            LIBRARIES
                .iter()
                .enumerate()
                .skip(if hides_gpus { SEARCHED } else { 0 })
        {
            list.push(":");
            list.push(
                self.staged
                    .join(if place < SEARCHED { "searched" } else { "" })
                    .join(name),
            );
        }
        list
    }

    pub fn enter(&self, command: &mut Command, machine: &Machine, state: &Path) {
        machine.configure(command, state);
        command
            .env(
                "LD_LIBRARY_PATH",
                prepend("LD_LIBRARY_PATH", self.staged.join("searched")),
            )
            .env(
                "PYTHONPATH",
                prepend("PYTHONPATH", self.staged.join("site-packages")),
            )
            .env("GLOO_SOCKET_IFNAME", "lo")
            .env_remove("CUDA_VISIBLE_DEVICES");
    }

    pub fn books(&self, machine: &Machine, state: &Path) -> Result<Books, Failure> {
        let mut command = Command::new(&self.books);
        machine.configure(&mut command, state);
        let failure =
            |why: String| Failure::new(format!("cannot read the simulator's books: {why}"));
        let printed = command
            .output()
            .map_err(|error| failure(error.to_string()))?;
        serde_json::from_slice(&printed.stdout)
            .map_err(|_| failure(String::from_utf8_lossy(&printed.stderr).trim().into()))
    }
}

/// The simulator's notes of one sort, each once.
pub fn notes(state: &Path, sort: &str) -> Vec<String> {
    let text = fs::read_to_string(state.join("notes")).unwrap_or_default();
    let own = text
        .lines()
        .filter_map(|line| Some(line.strip_prefix(sort)?.trim().to_owned()));
    gpuwatch_analysis::words::distinct(own)
}
