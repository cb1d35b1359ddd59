//! Python for the user to paste, in the job's own terms.

use std::sync::Arc;

use gpuwatch_trace::variables::FAMILIES;

use super::rewrite::{self, load_to_cpu};
use crate::frameworks::Sign;
use crate::job::Proc;
use crate::{Role, Site, Stack};

/// The text of a line, if it is surely the one that ran.
pub(crate) fn source(site: Option<&Site>) -> Option<&str> {
    let text = site.filter(|site| !site.source_changed)?.source.as_deref();
    text.map(rewrite::code)
}

pub(crate) fn uses_torch(proc: &Proc) -> bool {
    proc.trace.uses_torch()
}

/// Python for the number of the GPU that the launcher means for a rank.
pub(super) fn local_rank(proc: &Proc) -> String {
    let mut names = FAMILIES.iter().flat_map(|family| family.local_rank);
    let states_it = |name: &&&str| proc.trace.number(&[name]) == proc.local_rank;
    match names.find(states_it).filter(|_| proc.local_rank.is_some()) {
        Some(name) => format!("int(os.environ[\"{name}\"])"),
        None => "rank".into(),
    }
}

/// The line that makes a rank's own GPU the default one, if the rank runs PyTorch.
pub(crate) fn set_device_by_rank(proc: &Proc) -> Option<String> {
    uses_torch(proc).then(|| format!("torch.cuda.set_device({})", local_rank(proc)))
}

/// Python for the GPU that a process works on.
pub(super) fn own_device(proc: &Proc) -> String {
    match proc.homes.as_deref() {
        Some(&[home]) if proc.local_rank.or(proc.rank) == Some(home) => local_rank(proc),
        Some(&[home]) if proc.role == Role::Main => home.to_string(),
        _ => "device".into(),
    }
}

/// Loading a checkpoint to the CPU: the user's own line if it can be rewritten, else the call.
pub(crate) fn load_on_cpu(stack: Option<&Arc<Stack>>, site: Option<&Site>) -> Option<String> {
    let call = || {
        let mut frames = stack?.python.iter().chain(&stack?.native);
        if frames.any(|frame| frame.is(Sign::Safetensors)) {
            return Some("load_file(path, device=\"cpu\")".into());
        }
        stack?
            .has(Sign::TorchLoad)
            .then(|| "torch.load(path, map_location=\"cpu\")".into())
    };
    source(site).and_then(load_to_cpu).or_else(call)
}
