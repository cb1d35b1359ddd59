//! What only this machine knows: who is alive, the time, and source text.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use gpuwatch_analysis::{Rehearsal, SourceLine, Surroundings, words};
use gpuwatch_trace::Process;
use gpuwatch_trace::variables::GPUWATCH_RUN;
use rustix::process::{Pid, test_kill_process};

/// Source files are read this far, and their lines shown this long, at most.
const MOST_SOURCE_BYTES: u64 = 8 << 20;
const MOST_SOURCE_CHARACTERS: usize = 400;

pub(super) struct Machine {
    boot_id: Option<String>,
    /// The PID namespace, if it is the one that `/proc` shows.
    pid_ns: Option<u64>,
    pub redacts: bool,
    pub rehearsal: Option<Rehearsal>,
}

fn unix_us(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_micros() as u64)
}

impl Machine {
    pub fn new() -> Self {
        let own_proc = fs::read_link("/proc/self")
            .is_ok_and(|pid| pid == Path::new(&std::process::id().to_string()));
        Self {
            redacts: false,
            rehearsal: None,
            boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id")
                .ok()
                .map(|id| id.trim().to_owned()),
            pid_ns: fs::metadata("/proc/self/ns/pid")
                .ok()
                .filter(|_| own_proc)
                .map(|namespace| namespace.ino()),
        }
    }

    /// Whether a traced process is alive, if that can be seen from here, and its parent now.
    pub fn look_for(&self, process: &Process) -> (Option<bool>, Option<u32>) {
        self.look_beside(process, process.pid, process.start_ticks)
    }

    /// Whether an ancestor still lives that was started with the process's `GPUWATCH_RUN`. That
    /// may start the run's next attempt.
    pub fn goes_on_under_its_name(&self, process: &Process) -> bool {
        let Some(name) = process.env.get(GPUWATCH_RUN).filter(|it| !it.is_empty()) else {
            return false;
        };
        let entry = format!("{GPUWATCH_RUN}={name}");
        process.ancestors.iter().any(|above| {
            let has_it = |all: Vec<u8>| {
                all.split(|&byte| byte == 0)
                    .any(|it| it == entry.as_bytes())
            };
            self.look_beside(process, above.pid, above.start_ticks).0 == Some(true)
                && fs::read(format!("/proc/{}/environ", above.pid)).is_ok_and(has_it)
        })
    }

    /// As `look_for`, for any process in the namespace of a traced one.
    fn look_beside(
        &self,
        traced: &Process,
        pid: u32,
        start_ticks: Option<u64>,
    ) -> (Option<bool>, Option<u32>) {
        let here = self.boot_id.is_some()
            && self.pid_ns.is_some()
            && (&self.boot_id, self.pid_ns) == (&traced.boot_id, traced.pid_ns);
        let path = format!("/proc/{pid}/stat");
        let Some(pid) = i32::try_from(pid)
            .ok()
            .and_then(Pid::from_raw)
            .filter(|_| here)
        else {
            return (None, None);
        };
        let Ok(stat) = fs::read(path) else {
            // `/proc` can hide other users' processes. Signal 0 only asks, and sends nothing.
            return (
                (test_kill_process(pid) == Err(rustix::io::Errno::SRCH)).then_some(false),
                None,
            );
        };
        let stat = String::from_utf8_lossy(&stat);
        // The fields after the name, which can itself hold spaces and brackets.
        let fields: Vec<&str> = stat
            .rsplit(')')
            .next()
            .unwrap_or("")
            .split_whitespace()
            .collect();
        let number = |place: usize| fields.get(place)?.parse::<u64>().ok();
        let (Some(parent), Some(threads), Some(started)) = (number(1), number(17), number(19))
        else {
            return (None, None);
        };
        let dead = matches!(fields[0], "Z" | "X") && threads <= 1;
        let alive = !dead && start_ticks.is_none_or(|ticks| ticks == started);
        (Some(alive), u32::try_from(parent).ok().filter(|_| alive))
    }
}

impl Surroundings for Machine {
    fn now_unix_us(&self) -> u64 {
        unix_us(SystemTime::now())
    }

    fn rehearsal(&self) -> Option<&Rehearsal> {
        self.rehearsal.as_ref()
    }

    fn redacts(&self) -> bool {
        self.redacts
    }

    fn source(&self, cwd: Option<&str>, file: &str, line: u32) -> Option<SourceLine> {
        // A trace from elsewhere must not be able to pull other files into a report.
        let path = Path::new(cwd.unwrap_or("")).join(file);
        let source = super::file::open(&path)
            .ok()
            .filter(|_| file.ends_with(".py"))?;
        let modified_unix_us = source
            .metadata()
            .and_then(|about| about.modified())
            .ok()
            .map(unix_us);
        let mut lines = BufReader::new(source.take(MOST_SOURCE_BYTES)).split(b'\n');
        let text = lines.nth(line.checked_sub(1)? as usize)?.ok()?;
        let text = words::shorten(
            String::from_utf8_lossy(&text).trim(),
            MOST_SOURCE_CHARACTERS,
        );
        (!text.is_empty()).then_some(SourceLine {
            text,
            modified_unix_us,
        })
    }
}
