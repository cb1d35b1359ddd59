//! A node: its launcher, its GPUs and who its processes are. Every node has the same pids.

use std::collections::BTreeMap;
use std::io;

use gpuwatch_trace::*;

use crate::Job;
use crate::journal::Journal;
use crate::rank::Rank;

pub const MIB: u64 = 1 << 20;
pub const SECOND: u64 = 1_000_000;
pub const GPU_BYTES: u64 = 80 << 30;
const LAUNCHER_PID: u32 = 70;
/// 1 January 2025.
const START_UNIX_US: u64 = 1_735_689_600 * SECOND;

pub struct Node<'a> {
    pub job: &'a Job,
    pub number: u32,
}

/// A fixed number that looks random.
pub fn scramble(seed: u64) -> u64 {
    let mixed = (seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ (mixed >> 31)).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}

fn words(line: &str) -> Vec<String> {
    line.split(' ').map(str::to_owned).collect()
}

pub fn pid_of(local: u32) -> u32 {
    LAUNCHER_PID + 10 + local
}

impl<'a> Node<'a> {
    pub fn new(job: &'a Job, number: u32) -> Self {
        Self { job, number }
    }

    pub fn uuid(&self, gpu: Ordinal) -> Option<String> {
        let node = self.number;
        Some(format!(
            "GPU-{node:06x}{gpu:02x}-0000-4000-8000-000000000000"
        ))
    }

    /// Writes the launcher's trace and those of its ranks.
    pub fn write(&self) -> io::Result<()> {
        let (job, per_node) = (self.job, self.job.per_node());
        let (uptime_s, nodes) = (4000 + u64::from(self.number) * 7, job.nodes);
        let launcher = ProcessInfo {
            pid: LAUNCHER_PID,
            start_ticks: Some(uptime_s * 100),
            parent: Some(1),
            name: Some("pt_elastic".into()),
            command: words(&format!(
                "/opt/conda/bin/python3 /opt/conda/bin/torchrun --nnodes={nodes} \
                 --nproc-per-node={per_node} --rdzv-endpoint=node0000:29500 train.py"
            )),
            preloaded: Some(true),
        };
        let mut journal = self.begin(&launcher, None, BTreeMap::new())?;
        let mut children = Vec::new();
        for local in 0..per_node {
            let rank = self.number * per_node + local;
            let worker = ProcessInfo {
                pid: pid_of(local),
                start_ticks: Some((uptime_s + 5) * 100),
                parent: Some(LAUNCHER_PID),
                name: Some("python3".into()),
                command: words("/opt/conda/bin/python3 -u train.py --config configs/7b.yaml"),
                preloaded: Some(true),
            };
            if job.missing != Some(rank) {
                let own = self.begin(&worker, Some(&launcher), self.variables(rank, local))?;
                let ended = Rank::new(self, rank, local, own).train()?;
                children.push((ended + 6 * SECOND, worker.pid, job.killed == Some(rank)));
            }
        }
        children.sort_unstable();
        for (t, pid, killed) in children {
            for beat in (journal.t..t).step_by(4_750_000).skip(1) {
                journal.push(Record::Heartbeat(Moment { t: beat }));
            }
            journal.t = t;
            journal.push(Record::Child(Child {
                t,
                pid,
                status: (!killed).then_some(0),
                signal: killed.then_some(9),
            }));
        }
        journal.push(exit(journal.t));
        journal.close()
    }

    fn variables(&self, rank: u32, local: u32) -> BTreeMap<String, String> {
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", local),
            ("WORLD_SIZE", self.job.ranks),
            ("LOCAL_WORLD_SIZE", self.job.per_node()),
            ("GROUP_RANK", self.number),
            ("GROUP_WORLD_SIZE", self.job.nodes),
            ("MASTER_PORT", 29500),
            ("TORCHELASTIC_RESTART_COUNT", 0),
            ("TORCHELASTIC_MAX_RESTARTS", 0),
        ];
        let texts = [("MASTER_ADDR", "node0000"), ("TORCHELASTIC_RUN_ID", "none")];
        (numbers
            .into_iter()
            .map(|(name, n)| (name.into(), n.to_string())))
        .chain(texts.map(|(name, text)| (name.into(), text.into())))
        .collect()
    }

    /// A process's first lines, up to the list of its GPUs.
    fn begin(
        &self,
        who: &ProcessInfo,
        parent: Option<&ProcessInfo>,
        env: BTreeMap<String, String>,
    ) -> io::Result<Journal> {
        let node = u64::from(self.number);
        let init = ProcessInfo {
            pid: 1,
            start_ticks: Some(1000),
            name: Some("bash".into()),
            command: words("/bin/bash /workspace/llm/launch.sh"),
            preloaded: Some(false),
            ..ProcessInfo::default()
        };
        let host = format!("node{node:04}");
        let seed = scramble(node << 20 | u64::from(who.pid));
        let clock_error = scramble(node) % (90 * SECOND);
        let process = Process {
            command_shape: None,
            has_parents_command: Some(false),
            format: FORMAT,
            version: VERSION.into(),
            commit: COMMIT.into(),
            id: format!("{seed:016x}{:016x}", scramble(seed >> 1)),
            unix_us: START_UNIX_US + clock_error + parent.map_or(0, |_| 5 * SECOND),
            boot_us: who.start_ticks.unwrap_or(0) * 10_000 + 3 * SECOND,
            host: Some(host.clone()),
            boot_id: Some(format!("{node:08x}-0000-4000-8000-00000000b007")),
            pid_ns: Some(4_026_532_700),
            pid: who.pid,
            start_ticks: who.start_ticks,
            session: Some(who.pid),
            ancestors: parent.cloned().into_iter().chain([init]).collect(),
            uid: Some(1000),
            user: Some("trainer".into()),
            cwd: Some("/workspace/llm".into()),
            exe: Some("/opt/conda/bin/python3.12".into()),
            name: who.name.clone(),
            command: who.command.clone(),
            rank: env.get("RANK").and_then(|rank| rank.parse().ok()),
            env,
            python: Some(Python {
                version: "3.12.4".into(),
                stacks: true,
            }),
            forked_from: None,
            census: Some(Default::default()),
            heartbeat_ms: Some(5000),
        };
        let mut journal = Journal::create(&self.job.directory.join(host), process)?;
        journal.push(Record::Init(Init {
            driver_version: Some(12080),
            device_count: Some(self.job.per_node()),
            ..Init::default()
        }));
        for gpu in 0..self.job.per_node() {
            journal.push(Record::Gpu(Gpu {
                t: 0,
                gpu,
                uuid: self.uuid(gpu),
                name: Some("Generated GPU".into()),
                total_bytes: Some(GPU_BYTES),
                pci: Some(format!("0000:{:02x}:00.0", 16 + gpu)),
                ..Gpu::default()
            }));
        }
        journal.push(Record::Host(Box::new(Host {
            virtual_bytes: Some(40 << 30),
            resident_bytes: Some(3 << 30),
            memory_total_bytes: Some(2 << 40),
            memory_available_bytes: Some(1 << 40),
            overcommit_mode: Some(0),
            shm_total_bytes: Some(64 << 30),
            shm_free_bytes: Some(60 << 30),
            ..Host::default()
        })));
        Ok(journal)
    }
}

pub fn exit(t: Micros) -> Record {
    Record::Exit(Exit {
        t,
        how: ExitWay::Exit,
        status: Some(0),
    })
}
