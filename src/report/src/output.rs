//! Where a report goes.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{Access, access};
use rustix::process::geteuid;

use crate::Failure;

/// The bits of a mode that are for anyone but the owner.
const OTHERS: u32 = 0o077;

fn cannot_write(file: Option<&Path>, error: io::Error) -> Failure {
    let place = file.map_or("standard output".into(), |path| path.display().to_string());
    Failure::new(format!("cannot write to {place}: {error}"))
}

/// Fails if `file` could not be written now. It is neither made nor changed.
pub fn check_writable(file: &Path) -> Result<(), Failure> {
    let folder = Path::new(".").join(file.parent().unwrap_or(file)).join(".");
    let outcome = match file.metadata() {
        Ok(about) if about.is_dir() => Err(rustix::io::Errno::ISDIR),
        Ok(about) if is_exposed(&about) && !is_ours(&about) => {
            return Err(cannot_write(Some(file), exposed()));
        }
        Ok(_) => access(file, Access::WRITE_OK),
        Err(_) => access(folder, Access::WRITE_OK),
    };
    outcome.map_err(|error| cannot_write(Some(file), error.into()))
}

fn is_exposed(about: &Metadata) -> bool {
    about.is_file() && about.mode() & OTHERS != 0
}

fn is_ours(about: &Metadata) -> bool {
    [0, about.uid()].contains(&geteuid().as_raw())
}

fn exposed() -> io::Error {
    io::Error::other(
        "other users can read it, and its mode cannot be changed; use > to write there",
    )
}

/// A report says what its traces do, and only their owner can read those.
fn create_private(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    let file = options.write(true).create(true).mode(0o600).open(path)?;
    let about = file.metadata()?;
    if is_exposed(&about) {
        let private = Permissions::from_mode(about.mode() & !OTHERS);
        file.set_permissions(private).map_err(|_| exposed())?;
    }
    if about.is_file() {
        file.set_len(0)?;
    }
    Ok(file)
}

/// Writes to a file or stdout. A reader that has gone away, as `head` does, is no failure.
pub fn emit(
    file: Option<&Path>,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    let sink: io::Result<Box<dyn Write>> = match file {
        Some(path) => create_private(path).map(|file| Box::new(file) as _),
        None => Ok(Box::new(io::stdout().lock())),
    };
    let outcome = sink
        .map(BufWriter::new)
        .and_then(|mut out| write(&mut out).and_then(|()| out.flush()));
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(cannot_write(file, error)),
        _ => Ok(()),
    }
}
