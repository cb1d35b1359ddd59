//! A pretend process that writes the records which the recorder would.

use std::collections::BTreeMap;

use gpuwatch_analysis::{
    Finding, Input, Observed, Report, Severity, Shared, SourceLine, Surroundings, Trace, analyse,
};
use gpuwatch_trace::*;

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;
pub const SECOND: u64 = 1_000_000;
pub const GPU_BYTES: u64 = 16 * GIB;
const EPOCH: u64 = 1_700_000_000 * SECOND;
const BOOTED_FOR: u64 = 1000 * SECOND;

pub fn uuid(gpu: u32) -> String {
    format!("GPU-{gpu:08}")
}

#[derive(Clone)]
pub struct Program {
    pub header: Process,
    pub records: Vec<Record>,
    pub observed: Observed,
    pub t: u64,
    totals: BTreeMap<u32, GpuTotals>,
    rows: BTreeMap<(u32, SiteId), u64>,
    sites: BTreeMap<String, SiteId>,
    frames: u32,
}

impl Program {
    /// A process without a rank, started from a shell on a node with four GPUs.
    pub fn new(pid: u32) -> Self {
        let header = Process {
            format: FORMAT,
            id: format!("{pid:08}"),
            unix_us: EPOCH,
            boot_us: BOOTED_FOR,
            host: Some("node0".into()),
            boot_id: Some("boot-node0".into()),
            pid_ns: Some(1),
            pid,
            start_ticks: Some(BOOTED_FOR / 10_000),
            command: vec!["python".into(), "train.py".into()],
            heartbeat_ms: Some(5000),
            ..Process::default()
        };
        let mut program = Self {
            header,
            records: vec![Record::Init(Init::default())],
            observed: Observed {
                alive: Some(false),
                ..Observed::default()
            },
            t: 0,
            totals: BTreeMap::new(),
            rows: BTreeMap::new(),
            sites: BTreeMap::new(),
            frames: 0,
        };
        program.records.extend((0..4).map(|gpu| {
            Record::Gpu(Gpu {
                gpu,
                uuid: Some(uuid(gpu)),
                total_bytes: Some(GPU_BYTES),
                ..Gpu::default()
            })
        }));
        program.under(10, "bash")
    }

    /// A rank under torchrun, on a node of four.
    pub fn rank(rank: u32, world: u32) -> Self {
        let program = Self::new(100 + rank).under(50, "torchrun");
        program
            .var("RANK", rank)
            .var("LOCAL_RANK", rank % 4)
            .var("WORLD_SIZE", world)
    }

    pub fn var(mut self, name: &str, value: impl ToString) -> Self {
        self.header.env.insert(name.into(), value.to_string());
        self
    }

    pub fn under(mut self, pid: u32, program: &str) -> Self {
        self.header.ancestors = vec![ProcessInfo {
            pid,
            command: vec![program.into()],
            ..ProcessInfo::default()
        }];
        self
    }

    pub fn child_of(mut self, parent: &Self) -> Self {
        self = self.under(parent.header.pid, "python");
        self.header.ancestors[0].start_ticks = parent.header.start_ticks;
        self.header.env = parent.header.env.clone();
        self
    }

    /// On another machine, whose wall clock is wrong by `skew` seconds.
    pub fn on(mut self, host: &str, skew: i64) -> Self {
        self.header.host = Some(host.into());
        self.header.boot_id = Some(format!("boot-{host}"));
        self.header.id += host;
        self.header.unix_us = self
            .header
            .unix_us
            .saturating_add_signed(skew * SECOND as i64);
        self
    }

    pub fn later(mut self, seconds: u64) -> Self {
        self.header.unix_us += seconds * SECOND;
        self.header.boot_us += seconds * SECOND;
        self.header.start_ticks = Some(self.header.boot_us / 10_000);
        self.header.id = format!("{seconds}-{}", self.header.id);
        self
    }

    /// The site of a stack such as `lib.py:3:load < train.py:9:main`, innermost first.
    pub fn site(&mut self, stack: &str) -> Option<SiteId> {
        let id = self.sites.len() as u32;
        if let Some(&known) = self.sites.get(stack) {
            return Some(known);
        }
        let mut python = Vec::new();
        for frame in stack.split(" < ") {
            let [file, line, function] = frame.split(':').collect::<Vec<_>>()[..] else {
                panic!("{frame} is not FILE:LINE:FUNCTION");
            };
            let (file, function) = (Some(file.into()), Some(function.into()));
            self.records.push(Record::Frame(Frame {
                id: self.frames,
                file,
                line: line.parse().ok(),
                function,
                ..Frame::default()
            }));
            python.push(self.frames);
            self.frames += 1;
        }
        self.records.push(Record::Site(Site {
            id,
            python,
            main: true,
            ..Site::default()
        }));
        self.sites.insert(stack.into(), id);
        Some(id)
    }

    fn tick(&mut self) -> u64 {
        self.t += 10;
        self.t
    }

    pub fn wait(mut self, micros: u64) -> Self {
        self.t += micros;
        let t = self.t;
        self.with(Record::Heartbeat(Moment { t }))
    }

    pub fn with(mut self, record: Record) -> Self {
        self.records.push(record);
        self
    }

    pub fn open(mut self, gpu: u32, stack: &str) -> Self {
        let (t, site) = (self.tick(), self.site(stack));
        self.totals.insert(
            gpu,
            GpuTotals {
                gpu: Some(gpu),
                ..GpuTotals::default()
            },
        );
        self.with(Record::Context(Context {
            t,
            gpu,
            site,
            tid: 1,
            ..Context::default()
        }))
    }

    fn block(&mut self, gpu: u32, bytes: i64, stack: &str) -> Block {
        let (t, site) = (self.tick(), self.site(stack));
        let totals = self.totals.get_mut(&gpu).expect("a context is open");
        totals.live = totals.live.saturating_add_signed(bytes);
        totals.peak = totals.peak.max(totals.live);
        *(if bytes > 0 {
            &mut totals.allocations
        } else {
            &mut totals.frees
        }) += 1;
        let row = self.rows.entry((gpu, site.unwrap())).or_default();
        *row = row.saturating_add_signed(bytes);
        let GpuTotals {
            live,
            allocations,
            frees,
            ..
        } = *totals;
        Block {
            t,
            gpu: Some(gpu),
            kind: Kind::Plain,
            bytes: bytes.unsigned_abs(),
            site,
            live,
            site_live: *row,
            allocations,
            frees,
            launches: 0,
        }
    }

    pub fn alloc(mut self, gpu: u32, bytes: u64, stack: &str) -> Self {
        let block = self.block(gpu, bytes as i64, stack);
        self.with(Record::Alloc(block))
    }

    pub fn free(mut self, gpu: u32, bytes: u64, stack: &str) -> Self {
        let block = self.block(gpu, -(bytes as i64), stack);
        self.with(Record::Free(block))
    }

    pub fn launch(mut self, gpu: u32, kernels: u64) -> Self {
        self.totals
            .get_mut(&gpu)
            .expect("a context is open")
            .launches += kernels;
        let (t, gpus) = (self.tick(), self.totals.values().cloned().collect());
        self.with(Record::Sample(Sample {
            t,
            gpus,
            ..Sample::default()
        }))
    }

    pub fn import(mut self, gpu: u32, bytes: u64) -> Self {
        let totals = self.totals.get_mut(&gpu).expect("a context is open");
        (totals.imports, totals.imported) = (totals.imports + 1, totals.imported + bytes);
        self.launch(gpu, 0)
    }

    /// Makes a GPU its home: a context, a gibibyte and many kernels.
    pub fn work(self, gpu: u32) -> Self {
        let ready = self
            .open(gpu, "train.py:10:main")
            .alloc(gpu, GIB, "train.py:11:main");
        ready.launch(gpu, 500).wait(SECOND)
    }

    /// A refusal, with NVML's list of pids and bytes if there is one.
    pub fn refuse(
        mut self,
        gpu: u32,
        bytes: u64,
        free: u64,
        listed: Option<&[(u32, u64)]>,
    ) -> Self {
        let (t, site) = (self.tick(), self.site("train.py:90:step"));
        let entry = |&(pid, bytes): &(u32, u64)| NvmlProcess {
            pid,
            bytes: Some(bytes),
            compute: true,
            ..NvmlProcess::default()
        };
        let held_bytes = Some(self.totals[&gpu].live);
        let nvml = listed.map(|listed| Nvml {
            t,
            gpu,
            held_bytes,
            processes: Some(listed.iter().map(entry).collect()),
            ..Nvml::default()
        });
        let (gpu, free_bytes, total_bytes) = (Some(gpu), Some(free), Some(GPU_BYTES));
        self.with(Record::Refusal(Box::new(Refusal {
            t,
            gpu,
            bytes,
            site,
            free_bytes,
            total_bytes,
            nvml,
            ..Refusal::default()
        })))
    }

    pub fn exit(mut self, status: i32) -> Self {
        let t = self.tick();
        self.with(Record::Exit(Exit {
            t,
            how: ExitWay::Exit,
            status: Some(status),
        }))
    }

    pub fn running(mut self) -> Self {
        self.observed.alive = Some(true);
        self
    }
}

struct NextDay;

impl Surroundings for NextDay {
    fn now_unix_us(&self) -> u64 {
        EPOCH + 86_400 * SECOND
    }

    fn source(&self, _: Option<&str>, file: &str, line: u32) -> Option<SourceLine> {
        let text = "    state = torch.load(path)  # resume".into();
        ((file, line) == ("train.py", 41)).then_some(SourceLine {
            text,
            modified_unix_us: None,
        })
    }
}

pub fn report(programs: impl IntoIterator<Item = Program>) -> Report {
    let shared = Shared::new(8);
    let fold = |program: Program| {
        let mut trace = Trace::new(program.header, &shared);
        program
            .records
            .into_iter()
            .for_each(|record| trace.push(record));
        (trace, program.observed)
    };
    let traces: Vec<(Trace, Observed)> = programs.into_iter().map(fold).collect();
    let inputs: Vec<Input> = traces
        .iter()
        .map(|(trace, observed)| Input {
            trace,
            observed: *observed,
        })
        .collect();
    analyse(&inputs, None, &NextDay).expect("there are traces")
}

/// The errors and warnings, as `id` or `id:cause`.
pub fn problems(report: &Report) -> Vec<String> {
    let name = |finding: &Finding| {
        finding.cause.map_or(finding.id.to_string(), |cause| {
            format!("{}:{cause}", finding.id)
        })
    };
    report
        .findings
        .iter()
        .filter(|finding| finding.severity > Severity::Note)
        .map(name)
        .collect()
}

#[track_caller]
pub fn assert_quiet(programs: impl IntoIterator<Item = Program>) -> Report {
    let report = report(programs);
    assert_eq!(problems(&report), [""; 0], "{:#?}", report.groups);
    report
}

pub fn line(site: &Option<gpuwatch_analysis::Site>) -> Option<u32> {
    site.as_ref()?.line
}
