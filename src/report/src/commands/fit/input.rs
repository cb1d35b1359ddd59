//! Gives every run of the job the same standard input, though that can be read only once.

use std::fs::File;
use std::io::{self, IsTerminal, PipeWriter, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError};

/// Keeps what has been read in a file. It reads no further ahead of the job than a pipe holds.
#[derive(Clone)]
pub struct Input {
    kept: Arc<File>,
    /// Held while more is read.
    turn: Arc<Mutex<()>>,
}

impl Input {
    pub fn new(folder: &Path) -> io::Result<Self> {
        Ok(Self {
            kept: Arc::new(tempfile::tempfile_in(folder)?),
            turn: Arc::default(),
        })
    }

    fn read_at(&self, piece: &mut [u8], offset: u64) -> io::Result<usize> {
        if let length @ 1.. = self.kept.read_at(piece, offset)? {
            return Ok(length);
        }
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        if let length @ 1.. = self.kept.read_at(piece, offset)? {
            return Ok(length);
        }
        let length = io::stdin().read(piece)?;
        self.kept.write_all_at(&piece[..length], offset)?;
        Ok(length)
    }

    fn feed(&self, mut job: PipeWriter) -> io::Result<()> {
        let (mut piece, mut offset) = (vec![0; 64 << 10], 0);
        while let length @ 1.. = self.read_at(&mut piece, offset)? {
            job.write_all(&piece[..length])?;
            offset += length as u64;
        }
        Ok(())
    }

    /// From its beginning. A terminal is passed on as it is.
    pub fn for_a_run(&self) -> io::Result<Stdio> {
        if io::stdin().is_terminal() {
            return Ok(Stdio::inherit());
        }
        let ((reader, writer), input) = (io::pipe()?, self.clone());
        std::thread::Builder::new().spawn(move || input.feed(writer))?;
        Ok(reader.into())
    }
}
