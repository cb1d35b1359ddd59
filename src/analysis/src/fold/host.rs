//! The host's side of a process: its tightest moments, its forks and its children's ends.

use std::collections::VecDeque;

use gpuwatch_trace::{Child, Fork, Host};

const MOST_CHILDREN: usize = 256;

#[derive(Clone, Debug, Default)]
pub(crate) struct HostHistory {
    pub latest: Option<Box<Host>>,
    /// The reading with the least room in `/dev/shm`.
    pub fullest_shm: Option<Box<Host>>,
    /// The reading with the least room in the cgroup.
    pub fullest_cgroup: Option<Box<Host>>,
    /// The cgroup's count of kills by the kernel, at the first reading and at the latest.
    pub oom_kills: Option<(u64, u64)>,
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
        self.latest = Some(host);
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
