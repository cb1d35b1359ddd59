//! The host's side of a process: its tightest moments, its forks and its children's ends.

use std::collections::VecDeque;
use std::sync::Arc;

use gpuwatch_trace::{Child, Fork, Host};

use super::Progress;

const MOST_CHILDREN: usize = 256;
const MOST_LEVELS: usize = 48;

/// The process's own memory on the host, at a moment when it had just worked on a GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Level {
    pub bytes: u64,
    pub when: Progress,
    /// The steps that had finished.
    pub steps: u64,
    /// The distinct stacks that had been seen.
    pub stacks: usize,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct HostHistory {
    pub latest: Option<Arc<Host>>,
    /// The reading with the least room in `/dev/shm`.
    pub fullest_shm: Option<Box<Host>>,
    /// The reading with the least room in the cgroup.
    pub fullest_cgroup: Option<Box<Host>>,
    /// The cgroup's count of kills by the kernel, at the first reading and at the latest.
    pub oom_kills: Option<(u64, u64)>,
    /// Spread evenly over its work. Of two that were merged the lower stays, but the latest does too.
    pub levels: Vec<Level>,
    /// The reading that was the latest at the last of those. Tear-down does not change it.
    pub at_last_level: Option<Arc<Host>>,
    /// The latest forks that succeeded.
    pub forks: VecDeque<Fork>,
    pub failed_fork: Option<Fork>,
    /// The latest children to end. Those that ended well are the first to be forgotten.
    pub children: VecDeque<Child>,
}

impl HostHistory {
    /// The share of `/dev/shm` in use.
    pub fn shm_share(host: &Host) -> Option<f64> {
        let total = host.shm_total_bytes.filter(|&total| total > 0)?;
        Some(total.saturating_sub(host.shm_free_bytes?) as f64 / total as f64)
    }

    /// What the cgroup uses that the kernel cannot drop.
    pub fn cgroup_held(host: &Host) -> Option<u64> {
        Some(
            host.cgroup_memory_bytes?
                .saturating_sub(host.cgroup_cache_bytes.unwrap_or(0)),
        )
    }

    /// That, as a share of the cgroup's limit.
    pub fn cgroup_share(host: &Host) -> Option<f64> {
        let limit = host.cgroup_memory_limit_bytes.filter(|&limit| limit > 0)?;
        Some(Self::cgroup_held(host)? as f64 / limit as f64)
    }

    pub(super) fn read(&mut self, host: Box<Host>) {
        if Self::shm_share(&host) > self.fullest_shm.as_deref().and_then(Self::shm_share) {
            self.fullest_shm = Some(host.clone());
        }
        if Self::cgroup_share(&host) > self.fullest_cgroup.as_deref().and_then(Self::cgroup_share) {
            self.fullest_cgroup = Some(host.clone());
        }
        if let Some(kills) = host.cgroup_oom_kills {
            self.oom_kills = Some((self.oom_kills.map_or(kills, |(first, _)| first), kills));
        }
        self.latest = Some(host.into());
    }

    pub(super) fn reside(&mut self, bytes: u64, when: Progress, steps: u64, stacks: usize) {
        let levels = &mut self.levels;
        if when.work() <= levels.last().map_or(0, |last| last.when.work()) {
            return;
        }
        if levels.len() == MOST_LEVELS {
            let work = |place: usize| levels[place].when.work();
            let gap = |&place: &usize| work(place + 2) - work(place - 1);
            let crowded = (1..MOST_LEVELS - 2).min_by_key(gap).unwrap_or(1);
            let next_is_higher = levels[crowded + 1].bytes > levels[crowded].bytes;
            levels.remove(crowded + usize::from(next_is_higher));
        }
        levels.push(Level {
            bytes,
            when,
            steps,
            stacks,
        });
        self.at_last_level.clone_from(&self.latest);
    }

    pub(super) fn fork(&mut self, fork: Fork) {
        if fork.child.is_none() {
            self.failed_fork = Some(fork);
            return;
        }
        if self.forks.len() == MOST_CHILDREN {
            self.forks.pop_front();
        }
        self.forks.push_back(fork);
    }

    pub(super) fn child(&mut self, child: Child) {
        if self.children.len() == MOST_CHILDREN {
            let dull = self
                .children
                .iter()
                .position(|child| child.status == Some(0));
            self.children.remove(dull.unwrap_or(0));
        }
        self.children.push_back(child);
    }
}
