//! Physical GPUs, whatever each process calls them.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use gpuwatch_trace::Ordinal;

use super::{Proc, ProcId};
use crate::Trace;
use crate::fold::Device;

/// An index into [`super::Job::gpus`].
pub(crate) type GpuId = usize;

/// A GPU of any run.
pub(crate) struct Card {
    pub device: Arc<Device>,
    pub machine: usize,
    /// The number that `nvidia-smi` shows.
    pub index: Option<u32>,
    /// Its name within its node.
    pub label: String,
    /// The processes of every run that used it.
    pub users: Vec<(ProcId, Ordinal)>,
}

/// The entries of `CUDA_VISIBLE_DEVICES`.
pub(crate) fn visible_list(list: &str) -> Vec<&str> {
    list.split(',')
        .map(str::trim)
        .take_while(|entry| !entry.is_empty() && !entry.starts_with('-'))
        .collect()
}

/// What the driver's list of GPUs has for an ordinal: a number or a UUID.
pub(crate) fn visible_entry(trace: &Trace, ordinal: Ordinal) -> Option<String> {
    let read = match &trace.init {
        Some(init) => init.visible_devices.as_deref(),
        None => trace.var(crate::fold::VISIBLE_DEVICES),
    };
    match read {
        Some(list) => visible_list(list)
            .get(ordinal as usize)
            .map(|&entry| entry.to_owned()),
        None => Some(ordinal.to_string()),
    }
}

/// Fills in each process's `gpus`.
pub(super) fn gather(procs: &mut [Proc]) -> Vec<Card> {
    let mut cards: Vec<Card> = Vec::new();
    let mut known = HashMap::default();
    // The number that a GPU has in the driver's own order, which is most often `nvidia-smi`'s.
    let mut listed_as = BTreeMap::new();
    for (id, proc) in procs.iter_mut().enumerate() {
        let trace = proc.trace;
        let mut ordinals: Vec<Ordinal> = trace
            .devices
            .keys()
            .chain(trace.gpus.keys())
            .copied()
            .collect();
        ordinals.sort_unstable();
        ordinals.dedup();
        for ordinal in ordinals {
            let device = trace.devices.get(&ordinal).cloned().unwrap_or_default();
            let entry = visible_entry(trace, ordinal);
            let name = device.uuid.clone().or(device.pci.clone());
            let name = name.unwrap_or_else(|| format!("{} {entry:?}", proc.node));
            let gpu = *known.entry((proc.machine, name)).or_insert(cards.len());
            if gpu == cards.len() {
                let (machine, label) = (proc.machine, format!("device {ordinal}"));
                cards.push(Card {
                    device: Arc::clone(&device),
                    machine,
                    index: None,
                    label,
                    users: Vec::new(),
                });
            }
            let card = &mut cards[gpu];
            if card.device.total_bytes < device.total_bytes {
                card.device = device;
            }
            if let Some(usage) = trace.gpus.get(&ordinal) {
                card.index = card.index.or(usage.index);
                card.users.extend(usage.used().then_some((id, ordinal)));
            }
            if let Some(number) = entry.and_then(|entry| entry.parse::<u32>().ok()) {
                listed_as.entry(gpu).or_insert(number);
            }
            proc.gpus.insert(ordinal, gpu);
        }
    }
    for proc in procs.iter() {
        number_by_bus(proc, &mut cards);
    }
    let mut uses: HashMap<(usize, usize, String), usize> = HashMap::default();
    let node_of: HashMap<GpuId, usize> = procs
        .iter()
        .flat_map(|proc| proc.gpus.values().map(|&gpu| (gpu, proc.node)))
        .collect();
    for (gpu, card) in cards.iter_mut().enumerate() {
        let uuid = card.device.uuid.as_deref();
        match (uuid, card.index.or(listed_as.get(&gpu).copied())) {
            (Some(uuid), _) if uuid.starts_with("MIG-") => card.label = short_uuid(uuid),
            (_, Some(number)) => card.label = format!("GPU {number}"),
            (Some(uuid), None) => card.label = short_uuid(uuid),
            (None, None) => {}
        }
        *uses
            .entry((card.machine, node_of[&gpu], card.label.clone()))
            .or_default() += 1;
    }
    // Containers that each see one GPU all call it 0.
    for (gpu, card) in cards.iter_mut().enumerate() {
        if uses[&(card.machine, node_of[&gpu], card.label.clone())] > 1
            && let Some(uuid) = &card.device.uuid
        {
            card.label = short_uuid(uuid);
        }
    }
    cards
}

fn short_uuid(uuid: &str) -> String {
    uuid.chars().take(12).collect()
}

/// A process that sees every GPU gives their numbers: `nvidia-smi` counts by PCI address.
fn number_by_bus(proc: &Proc, cards: &mut [Card]) {
    if proc
        .trace
        .init
        .as_ref()
        .is_none_or(|init| init.visible_devices.is_some())
    {
        return;
    }
    let address = |&gpu: &GpuId| {
        let device = &cards[gpu].device;
        let whole = device
            .uuid
            .as_ref()
            .is_none_or(|uuid| !uuid.starts_with("MIG-"));
        Some((device.pci.as_ref().filter(|_| whole)?.to_lowercase(), gpu))
    };
    let Some(mut by_bus) = proc.gpus.values().map(address).collect::<Option<Vec<_>>>() else {
        return;
    };
    by_bus.sort();
    for ((_, gpu), number) in by_bus.into_iter().zip(0..) {
        cards[gpu].index.get_or_insert(number);
    }
}
