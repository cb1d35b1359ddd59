//! What the traces of one job have in common is kept once.

use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};

use foldhash::{HashMap, HashSet};
use gpuwatch_trace as trace;

use super::tables::Numbered;
use gpuwatch_trace::GpuMemory;

use crate::frameworks::python::Owner;
use crate::{Frame, Stack};

/// The frames, stacks and GPUs of all traces. Threads that fold different traces can share it.
#[derive(Default)]
pub struct Shared {
    frames: Mutex<HashMap<Frame, Arc<Frame>>>,
    stacks: Mutex<HashMap<StackKey, Arc<Stack>>>,
    devices: Mutex<HashSet<Arc<Device>>>,
    pub(super) timeline_points: usize,
}

/// Frames are unique and outlive their stacks, so their addresses stand for them.
#[derive(PartialEq, Eq, Hash)]
struct StackKey {
    frames: Box<[usize]>,
    python_frames: usize,
    thread: Option<String>,
    grad: Option<bool>,
    flags: [bool; 4],
}

/// A GPU as the driver describes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Device {
    pub uuid: Option<String>,
    pub name: Option<String>,
    pub total_bytes: Option<u64>,
    pub pci: Option<String>,
    pub capability: Option<u32>,
    pub memory: GpuMemory,
    pub mps: bool,
}

impl Shared {
    /// For about this many traces. The more there are, the coarser each one's timelines.
    pub fn new(traces: usize) -> Arc<Self> {
        Arc::new(Self {
            timeline_points: (262_144 / traces.max(1)).clamp(96, 2048),
            ..Self::default()
        })
    }

    /// Drops what no trace refers to any more.
    pub fn sweep(&self) {
        let mut stacks = self.stacks.lock().unwrap_or_else(PoisonError::into_inner);
        stacks.retain(|_, stack| Arc::strong_count(stack) > 1);
        let mut frames = self.frames.lock().unwrap_or_else(PoisonError::into_inner);
        frames.retain(|_, frame| Arc::strong_count(frame) > 1);
    }

    pub(super) fn frame(&self, record: trace::Frame, generated: bool) -> Arc<Frame> {
        let frame = Frame {
            owner: if generated {
                Owner::Generated
            } else if record.installed {
                Owner::Package
            } else {
                Owner::default()
            },
            signs: Vec::new(),
            operator: record.operator().map(str::to_owned),
            function: record.function,
            file: record.file,
            line: record.line,
            library: record.library,
            offset: record.offset,
        };
        let mut frames = self.frames.lock().unwrap_or_else(PoisonError::into_inner);
        let known = frames
            .entry(frame)
            .or_insert_with_key(|frame| frame.clone().with_signs().into());
        Arc::clone(known)
    }

    pub(super) fn stack(&self, site: trace::Site, frames: &Numbered<Arc<Frame>>) -> Arc<Stack> {
        let resolve = |ids: &[u32]| -> Vec<&Arc<Frame>> {
            ids.iter().filter_map(|id| frames.get(id)).collect()
        };
        let (python, native) = (resolve(&site.python), resolve(&site.native));
        let key = StackKey {
            frames: python
                .iter()
                .chain(&native)
                .map(|frame| Arc::as_ptr(frame).addr())
                .collect(),
            python_frames: python.len(),
            thread: site.thread,
            grad: site.grad,
            flags: [site.main, site.truncated, site.autograd, site.capturing],
        };
        let mut stacks = self.stacks.lock().unwrap_or_else(PoisonError::into_inner);
        let known = stacks.entry(key).or_insert_with_key(|key| {
            let stack = Stack {
                python: python.into_iter().cloned().collect(),
                native: native.into_iter().cloned().collect(),
                thread: key.thread.clone(),
                main_thread: site.main,
                grad: site.grad,
                truncated: site.truncated,
                ..Stack::default()
            };
            Arc::new(stack.with_traits(site.autograd, site.capturing))
        });
        Arc::clone(known)
    }

    pub(super) fn device(&self, device: Device) -> Arc<Device> {
        let mut devices = self.devices.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = devices.get(&device) {
            return Arc::clone(known);
        }
        let device = Arc::new(device);
        devices.insert(Arc::clone(&device));
        device
    }
}
