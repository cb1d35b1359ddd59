//! `gpuwatch doctor`: will recording work here?
//!
//! Whatever can crash or hang (the loader, the driver, a stalled mount) is tried in a `child`
//! with a time limit, which is this program again, running a `probe`. The checks in `setup`,
//! `gpus` and `recording` judge the answers and write them on the `sheet`.

mod child;
mod gpus;
mod probe;
mod recording;
mod setup;
mod sheet;

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use child::Children;
use sheet::Sheet;

#[derive(clap::Args)]
#[command(after_help = "\
Run it where the job runs, with the job's environment. It opens a context and
allocates 2 MiB, for a moment, on the visible GPU with the most free memory.

Exit status: 0 if nothing failed (a machine with no GPU is no failure), else 1.

Examples:
  gpuwatch doctor
  srun --gpus=1 gpuwatch doctor --python /opt/venv/bin/python")]
pub struct DoctorArgs {
    /// The job's Python [default: python3, else python]
    #[arg(long, value_name = "PATH")]
    python: Option<OsString>,

    /// How long each check may take
    #[arg(long, value_name = "SECONDS", default_value_t = 60,
          value_parser = clap::value_parser!(u64).range(1..=86_400))]
    timeout: u64,
}

pub fn run(args: &DoctorArgs) -> ExitCode {
    if let Some(status) = probe::answer_if_asked() {
        return status;
    }
    let children = Children::new(Duration::from_secs(args.timeout));
    let sheet = &mut Sheet::new();

    let library = setup::library(sheet, &children);
    setup::preloads(sheet, &children, library.as_deref());
    setup::switch(sheet);
    let writable = setup::directory(sheet, &children);
    let driver = gpus::check(sheet, &children);

    let trial = (library.as_deref().zip(driver))
        .and_then(|(library, driver)| recording::Trial::new(sheet, library, driver, writable));
    recording::python(sheet, &children, trial.as_ref(), args.python.as_deref());
    match &trial {
        Some(trial) => trial.routes(sheet, &children),
        None if library.is_none() => sheet.skip("routes", "not tried without the library"),
        None if driver.is_none() => sheet.skip("routes", "not tried without a GPU"),
        None => sheet.skip("routes", "not tried without a place for their traces"),
    }
    sheet.finish(trial.is_some())
}
