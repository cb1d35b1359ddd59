//! One rank's life: it sets up, resumes, and trains. Samples come as often as the recorder's do.

use std::collections::BTreeMap;
use std::io;

use gpuwatch_trace::*;

use crate::journal::Journal;
use crate::node::{GPU_BYTES, MIB, Node, SECOND, exit, pid_of, scramble};
use crate::program::{self, Call, MODEL_SITES, WEIGHT_SITES};

const CONTEXT_BYTES: u64 = 520 * MIB;
const SEGMENTS: u32 = 160;
const SEGMENT_BYTES: u64 = 256 * MIB;
const STEP: u64 = SECOND / 2;
const LEAK_PER_STEP: u64 = 16 * MIB;

pub struct Rank<'a> {
    node: &'a Node<'a>,
    rank: u32,
    home: Ordinal,
    journal: Journal,
    gpus: BTreeMap<Ordinal, GpuTotals>,
    /// The driver's rows.
    blocks: BTreeMap<Option<SiteId>, SiteTotals>,
    /// The model's rows, in the order of its sites.
    tensors: Vec<SiteTotals>,
    leak: Option<SiteTotals>,
}

fn row(gpu: Ordinal, kind: Kind, site: Option<SiteId>) -> SiteTotals {
    SiteTotals {
        gpu: Some(gpu),
        kind,
        site,
        ..SiteTotals::default()
    }
}

/// What a line of the model holds when it is in use.
fn size_of(number: u32) -> u64 {
    (16 + scramble(number.into()) % 240) * MIB
}

impl<'a> Rank<'a> {
    pub fn new(node: &'a Node, rank: u32, home: Ordinal, journal: Journal) -> Self {
        Self {
            node,
            rank,
            home,
            journal,
            gpus: BTreeMap::new(),
            blocks: BTreeMap::new(),
            tensors: Vec::new(),
            leak: None,
        }
    }

    fn open(&mut self, gpu: Ordinal, call: &Call) {
        self.journal.t += SECOND / 2;
        let (site, t, tid) = (self.journal.site(call), self.journal.t, pid_of(self.home));
        self.journal.push(Record::Context(Context {
            t,
            gpu,
            uuid: self.node.uuid(gpu),
            primary: true,
            call: "cuDevicePrimaryCtxRetain".into(),
            site,
            tid,
            ..Context::default()
        }));
        (self.journal).push(Record::Select(Select { t, gpu, site, tid }));
        self.journal.push(Record::Nvml(Nvml {
            t,
            gpu,
            index: Some(gpu),
            reserved_bytes: None,
            total_bytes: Some(GPU_BYTES),
            free_bytes: Some(GPU_BYTES - CONTEXT_BYTES),
            held_bytes: Some(0),
            processes: Some(vec![NvmlProcess {
                pid: tid,
                bytes: Some(CONTEXT_BYTES),
                compute: true,
                ..NvmlProcess::default()
            }]),
        }));
        self.gpus.entry(gpu).or_default().gpu = Some(gpu);
    }

    fn block(&mut self, gpu: Ordinal, site: Option<SiteId>, bytes: u64, allocate: bool) {
        let totals = self.gpus.entry(gpu).or_default();
        let row = (self.blocks.entry(site)).or_insert_with(|| row(gpu, Kind::Plain, site));
        if allocate {
            (totals.live, totals.allocations) = (totals.live + bytes, totals.allocations + 1);
            (row.live, row.blocks) = (row.live + bytes, row.blocks + 1);
            row.allocations += 1;
        } else {
            (totals.live, totals.frees) = (totals.live - bytes, totals.frees + 1);
            (row.live, row.blocks) = (row.live - bytes, row.blocks - 1);
        }
        (totals.peak, row.peak) = (totals.peak.max(totals.live), row.peak.max(row.live));
        totals.high = totals.peak;
        self.journal.t += 900;
        let block = Block {
            t: self.journal.t,
            gpu: Some(gpu),
            kind: Kind::Plain,
            bytes,
            site,
            live: totals.live,
            site_live: row.live,
            allocations: totals.allocations,
            frees: totals.frees,
            launches: if allocate { totals.launches } else { 0 },
        };
        let record = if allocate {
            Record::Alloc
        } else {
            Record::Free
        };
        self.journal.push(record(block));
    }

    /// Everything up to the end of the first step. Returns the site of a cached segment.
    fn set_up(&mut self) -> Option<SiteId> {
        let (job, home) = (self.node.job, self.home);
        self.open(home, &program::set_device());
        let site = self.journal.site(&program::all_reduce());
        (0..24).for_each(|_| self.block(home, site, 16 * MIB, true));
        if job.resume_on_gpu {
            let call = program::load_checkpoint().through("libc10_cuda.so", 2);
            if home != 0 {
                self.open(0, &call);
            }
            let site = self.journal.site(&call);
            (0..4).for_each(|_| self.block(0, site, 128 * MIB, true));
        }
        let mut segment = None;
        for number in 0..MODEL_SITES {
            self.journal.t += 30_000;
            let call = program::model_site(number);
            let site = self.journal.site(&call);
            self.tensors.push(row(home, Kind::Tensor, site));
            if number % 4 == 0 {
                segment = self
                    .journal
                    .site(&call.through("libc10_cuda.so", number / 4));
            }
            if number % 8 < SEGMENTS * 8 / MODEL_SITES {
                self.block(home, segment, SEGMENT_BYTES, true);
            }
        }
        if job.leak == Some(self.rank) {
            let site = self.journal.site(&program::kept_loss());
            self.leak = Some(row(home, Kind::Tensor, site));
        }
        if job.stray == Some(self.rank) {
            self.open((home + 1) % job.per_node(), &program::memory_query());
        }
        segment
    }

    /// The ledger at some point within a step.
    fn sample(&mut self, steps: u64, complete: bool) {
        let t = self.journal.t;
        let depth = (scramble(t + u64::from(self.rank)) % u64::from(MODEL_SITES)) as u32;
        let (mut allocated, mut most, mut least) = (0, 0, 0);
        for (row, number) in self.tensors.iter_mut().zip(0..) {
            let (weight, size) = (number < WEIGHT_SITES, size_of(number));
            let held = weight || number <= depth;
            (row.live, row.blocks) = if held { (size, 32) } else { (0, 0) };
            (row.peak, row.low) = (size, if weight { size } else { 0 });
            row.allocations = if weight { 32 } else { 32 * steps };
            row.backward_frees = row.allocations - if weight { 32 } else { row.blocks };
            (allocated, most, least) = (allocated + row.live, most + size, least + row.low);
        }
        let mut leaked = 0;
        if let Some(row) = &mut self.leak {
            leaked = steps * LEAK_PER_STEP;
            (row.low, row.live, row.peak) = (row.live, leaked, leaked);
            (row.blocks, row.allocations) = (steps, steps);
        }
        let site = self.leak.as_ref().and_then(|row| row.site);
        let cached = u64::from(SEGMENTS) * SEGMENT_BYTES;
        let grown = |rank: &Self| rank.blocks.get(&site).map_or(0, |row| row.live);
        while cached + grown(self) < most + leaked {
            self.block(self.home, site, SEGMENT_BYTES, true);
        }
        let reserved = cached + grown(self);
        let totals = self.gpus.entry(self.home).or_default();
        totals.launches = steps * 9000;
        totals.tensors = Some(TensorTotals {
            allocated: allocated + leaked,
            reserved,
            peak: most + leaked,
            high: most + leaked,
            low: least,
            allocations: self.tensors.iter().map(|row| row.allocations).sum(),
        });
        let moved = match complete {
            true if steps == 1 => &self.tensors[..],
            true => &self.tensors[WEIGHT_SITES as usize..],
            false => &self.tensors[depth.max(WEIGHT_SITES + 4) as usize - 4..][..4],
        };
        let blocks = self.blocks.values().filter(|_| steps == 1);
        self.journal.push(Record::Sample(Sample {
            t: self.journal.t,
            gpus: self.gpus.values().cloned().collect(),
            sites: (moved.iter().chain(&self.leak).chain(blocks).cloned()).collect(),
            complete,
            last_site: self.tensors[depth as usize].site,
            ..Sample::default()
        }));
    }

    fn peaks(&mut self) {
        let at_home = self
            .blocks
            .values()
            .filter(|row| row.gpu == Some(self.home));
        let levels: [(bool, Vec<&SiteTotals>); 2] = [
            (false, at_home.collect()),
            (true, self.tensors.iter().chain(&self.leak).collect()),
        ];
        for (tensors, rows) in levels {
            let share = |row: &&SiteTotals| SiteBytes {
                kind: row.kind,
                site: row.site,
                bytes: row.peak,
            };
            self.journal.push(Record::Peak(Peak {
                t: self.journal.t,
                at: self.journal.t,
                gpu: Some(self.home),
                tensors,
                bytes: rows.iter().map(|row| row.peak).sum(),
                sites: rows.iter().map(share).collect(),
            }));
        }
    }

    /// Writes the whole trace, and returns the time of its last line.
    pub fn train(mut self) -> io::Result<Micros> {
        let job = self.node.job;
        let segment = self.set_up();
        let began = self.journal.t;
        self.sample(1, true);
        self.peaks();
        let goes_on = |journal: &Journal| match job.megabytes {
            Some(megabytes) => journal.bytes() < megabytes * 1_000_000 / u64::from(job.ranks),
            None => journal.t < began + job.seconds * SECOND,
        };
        let steps = |t: Micros| 2 + (t - began) / STEP;
        let mut complete_at = began * 3 / 2;
        while goes_on(&self.journal) {
            self.journal.t += (self.journal.t / 20).clamp(SECOND / 10, 4_750_000);
            let t = self.journal.t;
            self.sample(steps(t), t >= complete_at);
            if t >= complete_at {
                complete_at = t + (t / 2).min(60 * SECOND);
                self.journal.flush()?;
            }
            // Batches differ in length, so now and then a segment is given back and taken again.
            self.block(self.home, segment, SEGMENT_BYTES, false);
            self.block(self.home, segment, SEGMENT_BYTES, true);
        }
        if job.killed != Some(self.rank) {
            self.sample(steps(self.journal.t), true);
            if self.leak.is_some() {
                self.peaks();
            }
            self.journal.push(exit(self.journal.t));
        }
        let ended = self.journal.t;
        self.journal.close().map(|()| ended)
    }
}
