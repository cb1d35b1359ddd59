//! What was asked for, which is not always what the refused call says.

use gpuwatch_trace::Kind;

use crate::Trace;
use crate::fold::{Refused, Usage};
use crate::ledger::is_chunk;
use crate::words::bytes;

/// What the driver needed memory for, by how the call's name starts.
const PURPOSES: &[(&[&str], &str)] = &[
    (
        &["cuModule", "cuLibrary", "cuKernel", "cuFunc"],
        "to load kernels",
    ),
    (&["cuLaunch"], "to launch a kernel"),
    (
        &["cuGraph", "cuStreamBeginCapture", "cuStreamEndCapture"],
        "for a CUDA graph",
    ),
    (&["cuStreamCreate", "cuGreenCtxStream"], "for a stream"),
    (&["cuCtxSetLimit"], "to raise a context's limit"),
    (
        &["cuMemMap", "cuMemSetAccess", "cuIpcOpen", "cuCtxEnablePeer"],
        "for a mapping",
    ),
    (&["cuMemAddressReserve"], "for a range of addresses"),
    (&["cuMulticast"], "for multicast"),
    (&["cuMemCreate"], "to grow a segment"),
];

/// `None` if the size is not known. An expandable segment takes a request chunk by chunk, so the
/// size is then that of the tensor which followed.
pub(super) fn size(trace: &Trace, usage: &Usage, refused: &Refused) -> Option<u64> {
    match refused.record.kind {
        Kind::Driver => None,
        _ if is_chunk(trace, usage, refused) => refused.tensor_bytes,
        _ => Some(refused.record.bytes),
    }
}

/// Such as "2.0 GiB" or "memory to launch a kernel".
pub(super) fn describe(size: Option<u64>, call: &str) -> String {
    let purpose = PURPOSES
        .iter()
        .find(|(starts, _)| starts.iter().any(|start| call.starts_with(start)));
    match (size, purpose) {
        (Some(size), _) => bytes(size),
        (None, Some((_, purpose))) => format!("memory {purpose}"),
        (None, None) => format!("memory for {call}"),
    }
}
