//! One process's trace file. Frames and sites are written once, as the recorder writes them.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use gpuwatch_trace::{Frame, FrameId, Micros, Process, Record, Site, SiteId, encode, file_name};

use crate::program::{Call, Place};

pub struct Journal {
    file: File,
    unix_us: u64,
    buffer: Vec<u8>,
    flushed: u64,
    frames: HashMap<Place, FrameId>,
    sites: SiteId,
    /// The time of the next line.
    pub t: Micros,
}

impl Journal {
    pub fn create(directory: &Path, process: Process) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        let mut journal = Self {
            file: File::create(directory.join(file_name(&process)))?,
            unix_us: process.unix_us,
            buffer: Vec::new(),
            flushed: 0,
            frames: HashMap::new(),
            sites: 0,
            t: 0,
        };
        journal.push(Record::Process(Box::new(process)));
        Ok(journal)
    }

    pub fn push(&mut self, record: Record) {
        encode(&record, &mut self.buffer);
    }

    pub fn bytes(&self) -> u64 {
        self.flushed + self.buffer.len() as u64
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.flushed = self.bytes();
        self.file.write_all(&self.buffer)?;
        self.buffer.clear();
        Ok(())
    }

    /// Dates the file by its last line.
    pub fn close(mut self) -> io::Result<()> {
        self.flush()?;
        let last_line = UNIX_EPOCH + Duration::from_micros(self.unix_us + self.t);
        self.file.set_modified(last_line)
    }

    fn frame(&mut self, place: Place) -> FrameId {
        if let Some(&id) = self.frames.get(&place) {
            return id;
        }
        let (t, id) = (self.t, self.frames.len() as FrameId);
        self.frames.insert(place, id);
        self.push(Record::Frame(Frame {
            t,
            id,
            ..place.frame()
        }));
        id
    }

    pub fn site(&mut self, call: &Call) -> Option<SiteId> {
        let site = Site {
            t: self.t,
            id: self.sites,
            python: call.python.iter().map(|&place| self.frame(place)).collect(),
            native: call.native.iter().map(|&place| self.frame(place)).collect(),
            thread: Some("python3".into()),
            main: true,
            grad: Some(true),
            ..Site::default()
        };
        self.push(Record::Site(site));
        self.sites += 1;
        Some(self.sites - 1)
    }
}
