//! Processes and GPUs as sentences name them.

use std::collections::{BTreeMap, BTreeSet};

use super::{GpuId, Job, ProcId};
use crate::Role;
use crate::words::{MOST_RANGES, count, distinct, grouped, numbered, ranges, some_of, spans};

impl Job<'_> {
    pub fn host(&self, id: ProcId) -> &str {
        let host = self[id].trace.header.host.as_deref();
        host.unwrap_or("an unnamed node")
    }

    /// " on node1" if the run has several nodes, else nothing.
    pub fn on_node(&self, id: ProcId) -> String {
        if self.nodes.len() > 1 {
            format!(" on {}", self.host(id))
        } else {
            String::new()
        }
    }

    /// Such as "rank 1" or "loader worker 4250 of rank 1".
    pub fn name(&self, id: ProcId) -> String {
        let proc = &self[id];
        let noun = match (proc.role, proc.rank) {
            _ if proc.run != self.run => "process",
            (Role::Rank, Some(rank)) => return format!("rank {rank}"),
            (Role::Launcher, _) => "launcher process",
            (Role::LoaderWorker, _) => "loader worker",
            (Role::Helper, _) => "helper process",
            _ => "process",
        };
        match proc.serves.filter(|_| proc.run == self.run) {
            Some(rank) => format!("{noun} {} of rank {rank}", proc.pid()),
            None => format!("{noun} {}", proc.pid()),
        }
    }

    /// Such as "ranks 1-3", "ranks 1-7 of every node" or "8 loader workers of ranks 0-1".
    pub fn who(&self, ids: &[ProcId]) -> String {
        let mut by_role: BTreeMap<Role, BTreeSet<ProcId>> = BTreeMap::new();
        for &id in ids {
            let role = if self[id].run == self.run {
                self[id].role
            } else {
                Role::Main
            };
            by_role.entry(role).or_default().insert(id);
        }
        let part = |(role, ids): (Role, BTreeSet<ProcId>)| {
            let ids = Vec::from_iter(ids);
            let noun = match role {
                _ if ids.len() == 1 => return self.name(ids[0]),
                Role::Rank => return self.ranks(&ids),
                Role::Main => return format!("processes {}", self.pids(&ids)),
                Role::Launcher => "launcher process",
                Role::LoaderWorker => "loader worker",
                Role::Helper => "helper process",
            };
            match ids
                .iter()
                .map(|&id| self[id].serves)
                .collect::<Option<Vec<u32>>>()
            {
                Some(ranks) => format!("{} of {}", count(ids.len(), noun), numbered("rank", ranks)),
                None => count(ids.len(), noun),
            }
        };
        some_of(&by_role.into_iter().map(part).collect::<Vec<_>>(), 5)
    }

    /// Such as "4250, 4251 and 4252".
    pub fn pids(&self, ids: &[ProcId]) -> String {
        let pids = ids.iter().map(|&id| self[id].pid().to_string());
        some_of(&Vec::from_iter(pids), 4)
    }

    fn ranks(&self, ids: &[ProcId]) -> String {
        let ranks = distinct(ids.iter().filter_map(|&id| self[id].rank));
        let pieces = spans(&ranks).len();
        let mut by_node: BTreeMap<usize, BTreeSet<Option<u32>>> = BTreeMap::new();
        for &id in ids {
            by_node
                .entry(self[id].node)
                .or_default()
                .insert(self[id].local_rank);
        }
        let mut locals = by_node.values();
        let first = locals
            .next()
            .filter(|first| locals.all(|other| other == *first));
        let first = first.and_then(|first| first.iter().copied().collect::<Option<Vec<u32>>>());
        match first.filter(|_| by_node.len() > 2 && pieces > 1) {
            Some(locals) if by_node.len() == self.nodes.len() => {
                format!("{} of every node", numbered("rank", locals))
            }
            Some(locals) => format!(
                "local {} of {}",
                numbered("rank", locals),
                count(by_node.len(), "node")
            ),
            None if pieces > MOST_RANGES => {
                let some = ranges(ranks.into_iter().take(8));
                format!("{} ranks ({some}, …)", grouped(ids.len() as u64))
            }
            None => numbered("rank", ranks),
        }
    }

    /// Such as "GPU 0", or "GPU 0 of node1" if the run has several nodes.
    pub fn gpu_name(&self, gpu: GpuId) -> String {
        let label = &self.gpus[gpu].label;
        match self.place_of_gpu.get(&gpu).filter(|_| self.nodes.len() > 1) {
            Some(&place) => format!("{label} of {}", self.host(self.listed_gpus[place].1)),
            None => label.clone(),
        }
    }

    /// Such as "GPUs 1-3" or "GPU 0 of every node".
    pub fn gpu_names(&self, gpus: impl IntoIterator<Item = GpuId>) -> String {
        let gpus: BTreeSet<GpuId> = gpus.into_iter().collect();
        let mut by_node: BTreeMap<usize, (ProcId, BTreeMap<&str, Option<u32>>)> = BTreeMap::new();
        for &gpu in &gpus {
            let Some(&place) = self.place_of_gpu.get(&gpu) else {
                continue;
            };
            let seen_by = self.listed_gpus[place].1;
            let entry = by_node
                .entry(self[seen_by].node)
                .or_insert((seen_by, BTreeMap::new()));
            entry.1.insert(&self.gpus[gpu].label, self.gpus[gpu].number);
        }
        let Some((seen_by, labels)) = by_node.values().next() else {
            return count(gpus.len(), "GPU");
        };
        if by_node.values().any(|(_, other)| other != labels) {
            return format!(
                "{} of {}",
                count(gpus.len(), "GPU"),
                count(by_node.len(), "node")
            );
        }
        let names = match labels.values().copied().collect::<Option<Vec<u32>>>() {
            Some(numbers) => numbered("GPU", numbers),
            None => some_of(&Vec::from_iter(labels.keys()), 3),
        };
        match by_node.len() {
            _ if self.nodes.len() == 1 => names,
            1 => format!("{names} of {}", self.host(*seen_by)),
            all if all == self.nodes.len() => format!("{names} of every node"),
            some => format!("{names} of {}", count(some, "node")),
        }
    }
}
