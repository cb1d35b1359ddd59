//! NVML's lists of processes, on machines where they mean something else.

use gpuwatch_trace::{GpuMemory, Record};

use super::{Device, Trace};

impl Trace {
    /// Drops a list that would mislead. Under WSL2 it has no sizes, and none of Windows' programs.
    /// Under MPS, one without the clients has all their memory under the server.
    pub(super) fn weigh_list(&mut self, record: &mut Record) {
        let nvml = match record {
            Record::Nvml(nvml) => Some(nvml),
            Record::Context(context) => context.nvml.as_mut(),
            Record::Refusal(refusal) => refusal.nvml.as_mut(),
            Record::Exception(it) => it.refusal.as_mut().and_then(|it| it.nvml.as_mut()),
            _ => None,
        };
        let Some((device, nvml)) = nvml.and_then(|it| Some((self.devices.get_mut(&it.gpu)?, it)))
        else {
            return;
        };
        let clients = || nvml.processes.iter().flatten().filter(|entry| entry.mps);
        // Older drivers do not tell a client that it is one.
        if !device.mps && clients().any(|client| client.pid == self.header.pid) {
            *device = self.shared.device(Device {
                mps: true,
                ..Device::clone(device)
            });
        }
        if device.memory == GpuMemory::Wsl || device.mps && clients().next().is_none() {
            nvml.processes = None;
        }
    }
}
