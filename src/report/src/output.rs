//! Where a report goes.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use rustix::fs::{Access, access};

use crate::Failure;

fn cannot_write(file: Option<&Path>, error: io::Error) -> Failure {
    let place = file.map_or("standard output".into(), |path| path.display().to_string());
    Failure::new(format!("cannot write to {place}: {error}"))
}

/// Fails if `file` could not be written now. It is neither made nor changed.
pub fn check_writable(file: &Path) -> Result<(), Failure> {
    let folder = Path::new(".").join(file.parent().unwrap_or(file)).join(".");
    let outcome = match file.metadata() {
        Ok(about) if about.is_dir() => Err(rustix::io::Errno::ISDIR),
        Ok(_) => access(file, Access::WRITE_OK),
        Err(_) => access(folder, Access::WRITE_OK),
    };
    outcome.map_err(|error| cannot_write(Some(file), error.into()))
}

/// Writes to a file or stdout. A reader that has gone away, as `head` does, is no failure.
pub fn emit(
    file: Option<&Path>,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    let sink: io::Result<Box<dyn Write>> = match file {
        Some(path) => File::create(path).map(|file| Box::new(file) as _),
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
