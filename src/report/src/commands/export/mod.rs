//! `gpuwatch export`: the running jobs as Prometheus metrics.

mod fleet;
mod metrics;
mod server;

use std::fs::Permissions;
use std::io::{self, Write};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use crate::terminal::complain;
use crate::{Failure, load, units};
use fleet::Fleet;

pub const EXAMPLES: &str = "\
Examples:
  gpuwatch export /trace --listen 0.0.0.0:9841
  gpuwatch export /trace --textfile /var/lib/node_exporter/gpuwatch.prom --once";

#[derive(Clone, Debug, clap::Args)]
#[command(group(clap::ArgGroup::new("to").required(true)))]
pub struct ExportArgs {
    /// The traces' directory, which is searched recursively
    #[arg(
        default_value = gpuwatch_trace::settings::DEFAULT_DIRECTORY,
        value_hint = clap::ValueHint::AnyPath,
    )]
    path: PathBuf,

    /// Serve the metrics at /metrics; port 0 takes any free one
    #[arg(long, value_name = "ADDRESS:PORT", group = "to")]
    listen: Option<String>,

    /// Keep them in FILE, for node_exporter's textfile collector
    #[arg(long, value_name = "FILE", group = "to", value_hint = clap::ValueHint::FilePath)]
    textfile: Option<PathBuf>,

    /// Exit after one write, or one scrape
    #[arg(long)]
    once: bool,

    /// The time between two writes of the file
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = units::duration)]
    interval: Duration,

    /// How long a run that failed keeps its findings and refusals, so that alerts see them
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = units::duration)]
    linger: Duration,

    /// The most series; the newest runs get them first
    #[arg(long, value_name = "N", default_value_t = 50_000)]
    max_series: usize,
}

pub fn export(arguments: &ExportArgs) -> Result<ExitCode, Failure> {
    let path = &arguments.path;
    if let Err(error) = path.metadata() {
        let problem = format!("cannot read {}: {error}", path.display());
        if arguments.once {
            return Err(Failure::new(problem));
        }
        complain(&format!("gpuwatch: {problem}; waiting for it"));
    }
    let fleet = Fleet::new(path.clone(), arguments.linger, arguments.max_series);
    match (&arguments.textfile, &arguments.listen) {
        (Some(file), _) => keep_file(fleet, file, arguments)?,
        (_, address) => serve(fleet, address.as_deref().unwrap_or(""), arguments.once)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// A reader sees the old file or the new one, never a part.
fn replace(file: &Path, text: &str) -> io::Result<()> {
    let folder = Path::new(".").join(file.parent().unwrap_or(file));
    let mut new = tempfile::NamedTempFile::new_in(folder)?;
    // node_exporter runs as another user, so the umask must not count.
    let readable = Permissions::from_mode(0o644);
    new.as_file().set_permissions(readable)?;
    new.write_all(text.as_bytes())?;
    Ok(new.persist(file).map(drop)?)
}

fn keep_file(mut fleet: Fleet, file: &Path, arguments: &ExportArgs) -> Result<(), Failure> {
    let name = file.display();
    if load::is_trace(file) || file.metadata().is_ok_and(|about| !about.is_file()) {
        return Err(Failure::new(format!(
            "{name} is a trace or no plain file, and would be replaced"
        )));
    }
    let mut write = || {
        replace(file, &fleet.metrics()?)
            .map_err(|error| Failure::new(format!("cannot write to {name}: {error}")))
    };
    write()?;
    if arguments.once {
        return Ok(());
    }
    loop {
        std::thread::sleep(arguments.interval.max(Duration::from_millis(100)));
        // A disk that is full now may have room again.
        write().unwrap_or_else(|failure| failure.complain());
    }
}

fn serve(mut fleet: Fleet, address: &str, once: bool) -> Result<(), Failure> {
    let every_address = address
        .strip_prefix(':')
        .map(|port| format!("0.0.0.0:{port}"));
    let cannot = |error| Failure::new(format!("cannot listen on {address}: {error}"));
    let listener =
        TcpListener::bind(every_address.as_deref().unwrap_or(address)).map_err(cannot)?;
    let bound = listener.local_addr().map_err(cannot)?;
    complain(&format!("gpuwatch: serving http://{bound}/metrics"));
    server::serve(&listener, once, || fleet.metrics()).map_err(cannot)
}
