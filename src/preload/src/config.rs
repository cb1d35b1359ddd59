//! The `GPUWATCH*` variables.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use gpuwatch_trace::CensusMode;
use gpuwatch_trace::settings::{self, OFF, ON, is_one_of};

use crate::sys::{self, environment, stderr};

const DEFAULT_MAX_BYTES: u64 = 256_000_000;
/// Below this, the first line and the last would leave room for nothing else.
const LEAST_MAX_MB: f64 = 0.1;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GuardMode {
    Off,
    Warn,
    Abort,
}

/// How much of a command line is recorded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arguments {
    /// The program's name, without its directory.
    Name,
    /// The program, and its script or module.
    Program,
    /// Also the names of options, and numbers.
    Safe,
    /// All but what looks like a secret.
    Masked,
}

impl Arguments {
    /// For a process that merely shares a GPU with this one, and may be anybody's.
    pub fn of_strangers(self) -> Self {
        match self {
            Self::Masked => Self::Masked,
            _ => Self::Name,
        }
    }
}

pub struct Config {
    pub arguments: Arguments,
    pub directory: PathBuf,
    pub guard: GuardMode,
    pub census: CensusMode,
    pub max_bytes: u64,
}

/// A path kept without the heap, which a process that never uses CUDA should not pay for.
struct FixedPath([u8; 1024]);

impl Default for FixedPath {
    fn default() -> Self {
        Self([0; 1024])
    }
}

impl FixedPath {
    fn get(&self) -> Option<PathBuf> {
        let path = CStr::from_bytes_until_nul(&self.0).ok()?.to_bytes();
        (!path.is_empty()).then(|| OsStr::from_bytes(path).into())
    }
}

/// What held when the process started. By the first CUDA call the program may have changed its
/// directory or cleared its environment.
struct Start {
    cwd: FixedPath,
    variables: Variables,
}

#[derive(Default)]
struct Variables {
    directory: FixedPath,
    off: bool,
    masked_arguments: bool,
}

static START: OnceLock<Start> = OnceLock::new();

pub fn remember_start() {
    let mut cwd = FixedPath::default();
    // SAFETY: the buffer has the stated size. The raw call never allocates, unlike `getcwd(3)`.
    unsafe { libc::syscall(libc::SYS_getcwd, cwd.0.as_mut_ptr(), cwd.0.len()) };
    let variables = environment::collect(|found: &mut Variables, name, value| {
        if name == settings::DIRECTORY.as_bytes() && value.len() < found.directory.0.len() {
            found.directory = FixedPath::default();
            found.directory.0[..value.len()].copy_from_slice(value);
        }
        found.off |= name == settings::SWITCH.as_bytes() && is_one_of(value, OFF);
        found.masked_arguments |= name == settings::ARGUMENTS.as_bytes() && asks_for_masked(value);
    });
    let _ = START.set(Start { cwd, variables });
}

fn asks_for_masked(value: &[u8]) -> bool {
    is_one_of(value, &["masked"])
}

/// Whether everything is to pass through. Takes no lock and allocates nothing.
pub fn is_off() -> bool {
    // A set-uid program must not create files where its caller's environment says.
    // SAFETY: `getauxval` has no preconditions.
    let privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    let asked = environment::read(settings::SWITCH, |value| is_one_of(value, OFF));
    privileged || asked.unwrap_or_else(|| START.get().is_some_and(|start| start.variables.off))
}

/// The directory in which the process started.
pub fn start_directory() -> Option<PathBuf> {
    let remembered = START.get().and_then(|start| start.cwd.get());
    remembered
        .filter(|path| path.is_absolute())
        .or_else(|| std::env::current_dir().ok())
}

/// Reads one setting; a bad value gets one line on stderr and the default.
fn setting<T>(name: &str, expected: &str, parse: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
    let value = environment::get(name)?;
    let parsed = parse(&value);
    if parsed.is_none() {
        let value = String::from_utf8_lossy(&value);
        stderr::say(&format!("ignoring {name}={value:?}: expected {expected}"));
    }
    parsed
}

fn choice<T>(name: &str, expected: &str, choices: [(&[&str], T); 3]) -> Option<T> {
    setting(name, expected, |value| {
        let mut choices = choices.into_iter();
        choices.find_map(|(words, choice)| is_one_of(value, words).then_some(choice))
    })
}

impl Config {
    pub fn from_environment() -> Self {
        setting(settings::SWITCH, "on or off; recording is on", |value| {
            is_one_of(value, ON).then_some(())
        });
        let guards = [
            (OFF, GuardMode::Off),
            (&["warn"], GuardMode::Warn),
            (&["abort"], GuardMode::Abort),
        ];
        let guard = choice(
            settings::GUARD,
            "warn, abort or off; the guard is off",
            guards,
        );
        let censuses = [
            (OFF, CensusMode::Off),
            (&["refusal"], CensusMode::Refusal),
            (&["peaks"], CensusMode::Peaks),
        ];
        let census = choice(
            settings::CENSUS,
            "off, refusal or peaks; using refusal",
            censuses,
        );
        let max_bytes = setting(
            settings::MAX_MB,
            "a number, 0.1 or more; using 256",
            |value| {
                let megabytes: f64 = std::str::from_utf8(value).ok()?.trim().parse().ok()?;
                (megabytes.is_finite() && megabytes >= LEAST_MAX_MB)
                    .then_some((megabytes * 1e6) as u64)
            },
        );
        let directory =
            environment::read(settings::DIRECTORY, |value| OsStr::from_bytes(value).into())
                .or_else(|| START.get()?.variables.directory.get())
                .unwrap_or_else(|| settings::DEFAULT_DIRECTORY.into());
        setting(settings::ARGUMENTS, "masked or safe; using safe", |value| {
            is_one_of(value, &["masked", "safe"]).then_some(())
        });
        let masked_arguments = environment::read(settings::ARGUMENTS, asks_for_masked)
            .or_else(|| Some(START.get()?.variables.masked_arguments));
        let file_size_limit = sys::limit(libc::RLIMIT_FSIZE).unwrap_or(u64::MAX);
        Self {
            directory: start_directory().unwrap_or_default().join(directory),
            guard: guard.unwrap_or(GuardMode::Off),
            arguments: match masked_arguments {
                Some(true) => Arguments::Masked,
                _ => Arguments::Safe,
            },
            census: census.unwrap_or_default(),
            max_bytes: max_bytes.unwrap_or(DEFAULT_MAX_BYTES).min(file_size_limit),
        }
    }
}
