//! The child's side: each probe tries one thing and prints what happened, with no judgement.

mod directory;
#[allow(unsafe_code)]
mod driver;
#[allow(unsafe_code)]
mod library;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use serde::{Deserialize, Serialize};

pub use directory::{Place, scratch};
pub use driver::{Failed, Machine, Route, TRIAL_BYTES};

/// Holds the question. It is private to this program, and to this version of it.
pub const VARIABLE: &str = "GPUWATCH_DOCTOR_PROBE";

#[derive(Serialize, Deserialize)]
pub enum Probe {
    /// For each of these preloads, why the loader left it out: `Vec<Option<String>>`.
    Preloads(Vec<OsString>),
    /// Whether a trace can be written here: `Result<Place, String>`.
    Directory(OsString),
    /// The driver and its GPUs: `Result<Machine, String>`, or why there is no driver.
    Driver,
    /// Allocates and frees on a GPU: `Result<(), Failed>`.
    Allocate { gpu: i32, route: Route },
}

pub fn answer_if_asked() -> Option<ExitCode> {
    let probe = serde_json::from_str(&env::var(VARIABLE).ok()?).ok()?;
    let answer = match probe {
        Probe::Preloads(entries) => {
            let reasons = entries
                .iter()
                .map(|entry| library::why_not_preloaded(entry));
            serde_json::to_string(&reasons.collect::<Vec<_>>())
        }
        Probe::Directory(path) => serde_json::to_string(&directory::try_out(path.as_ref())),
        Probe::Driver => serde_json::to_string(&driver::describe()),
        Probe::Allocate { gpu, route } => serde_json::to_string(&driver::allocate(gpu, route)),
    };
    println!("\n{}", answer.ok()?);
    Some(ExitCode::SUCCESS)
}
