//! Physical GPUs, whatever each process calls them.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use gpuwatch_trace::Ordinal;

use super::process::Traced;
use super::users::Users;
use crate::Trace;
use crate::fold::Device;
use crate::words::distinct;

/// An index into [`super::Job::gpus`].
pub(crate) type GpuId = usize;

/// The GPU that each of a process's ordinals stands for.
pub(super) type Ordinals = BTreeMap<Ordinal, GpuId>;

/// A GPU of any run.
#[derive(Default)]
pub(crate) struct PhysicalGpu {
    pub device: Arc<Device>,
    pub machine: usize,
    /// The number that `nvidia-smi` shows.
    pub index: Option<u32>,
    /// Its name within its node, and the number in that name if there is one.
    pub label: String,
    pub number: Option<u32>,
    /// The processes of every run that used it.
    pub users: Users,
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
        None => trace.var(gpuwatch_trace::variables::CUDA_VISIBLE_DEVICES),
    };
    match read {
        Some(list) => visible_list(list)
            .get(ordinal as usize)
            .map(|&entry| entry.to_owned()),
        None => Some(ordinal.to_string()),
    }
}

/// The GPUs, and each process's ordinals.
pub(super) fn identify(procs: &[Traced]) -> (Vec<PhysicalGpu>, Vec<Ordinals>) {
    let mut gpus: Vec<PhysicalGpu> = Vec::new();
    let mut ordinals = vec![Ordinals::new(); procs.len()];
    let mut node_of = HashMap::default();
    let mut known = HashMap::default();
    // The number that a GPU has in the driver's own order, which is most often `nvidia-smi`'s.
    let mut listed_as = BTreeMap::new();
    for (id, proc) in procs.iter().enumerate() {
        let trace = proc.trace;
        for ordinal in distinct(trace.devices.keys().chain(trace.gpus.keys()).copied()) {
            let device = trace.devices.get(&ordinal).cloned().unwrap_or_default();
            let entry = visible_entry(trace, ordinal);
            let name = device.uuid.clone().or(device.pci.clone());
            let name = name.unwrap_or_else(|| format!("{} {entry:?}", proc.node));
            let gpu = *known.entry((proc.machine, name)).or_insert(gpus.len());
            if gpu == gpus.len() {
                gpus.push(PhysicalGpu {
                    device: Arc::clone(&device),
                    machine: proc.machine,
                    label: format!("device {ordinal}"),
                    ..PhysicalGpu::default()
                });
            }
            let physical = &mut gpus[gpu];
            if (physical.device.total_bytes, physical.device.mps) < (device.total_bytes, device.mps)
            {
                physical.device = device;
            }
            if let Some(usage) = trace.gpus.get(&ordinal) {
                physical.index = physical.index.or(usage.index);
                if usage.used() {
                    physical.users.add(id, ordinal, proc);
                }
            }
            if let Some(number) = entry.and_then(|entry| entry.parse::<u32>().ok()) {
                listed_as.entry(gpu).or_insert(number);
            }
            ordinals[id].insert(ordinal, gpu);
            node_of.insert(gpu, proc.node);
        }
    }
    for (proc, ordinals) in procs.iter().zip(&ordinals) {
        number_by_bus(proc, ordinals, &mut gpus);
    }
    let mut uses: HashMap<(usize, String), usize> = HashMap::default();
    for (id, gpu) in gpus.iter_mut().enumerate() {
        let number = gpu.index.or(listed_as.get(&id).copied());
        gpu.number = number.filter(|_| !is_slice(&gpu.device));
        match gpu.number {
            Some(number) => gpu.label = format!("GPU {number}"),
            None => gpu.name_by_uuid(),
        }
        *uses.entry((node_of[&id], gpu.label.clone())).or_default() += 1;
    }
    // Containers that each see one GPU all call it 0.
    for (id, gpu) in gpus.iter_mut().enumerate() {
        if uses[&(node_of[&id], gpu.label.clone())] > 1 {
            gpu.name_by_uuid();
        }
    }
    (gpus, ordinals)
}

impl PhysicalGpu {
    fn name_by_uuid(&mut self) {
        if let Some(uuid) = &self.device.uuid {
            (self.label, self.number) = (uuid.chars().take(12).collect(), None);
        }
    }
}

fn is_slice(device: &Device) -> bool {
    device
        .uuid
        .as_ref()
        .is_some_and(|uuid| uuid.starts_with("MIG-"))
}

/// A process that sees every GPU gives their numbers: `nvidia-smi` counts by PCI address.
fn number_by_bus(proc: &Traced, ordinals: &Ordinals, gpus: &mut [PhysicalGpu]) {
    if proc
        .trace
        .init
        .as_ref()
        .is_none_or(|init| init.visible_devices.is_some())
    {
        return;
    }
    let address = |&gpu: &GpuId| {
        let device = &gpus[gpu].device;
        let pci = device.pci.as_ref().filter(|_| !is_slice(device))?;
        Some((pci.to_lowercase(), gpu))
    };
    let Some(mut by_bus) = ordinals.values().map(address).collect::<Option<Vec<_>>>() else {
        return;
    };
    by_bus.sort();
    for ((_, gpu), number) in by_bus.into_iter().zip(0..) {
        gpus[gpu].index.get_or_insert(number);
    }
}
