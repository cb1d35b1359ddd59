//! Memory that is shared between processes, and the contexts that the sharing explains.

use gpuwatch_trace::{Kind, Share, ShareWay};

use super::{Trace, Usage};
use crate::frameworks::libraries::{NCCL, PYTORCH};

impl Trace {
    /// NCCL shares buffers from the GPU that it works on, and so explains no context. Nor does a
    /// shareable handle, unless it is a tensor's, which PyTorch opens on the tensor's own GPU.
    pub(super) fn share(&mut self, share: &Share) {
        self.shares.insert(share.way);
        let library = self.library(share.site);
        let (exports, imports) = match share.way {
            _ if library == Some(NCCL) => (false, false),
            ShareWay::Export => (true, false),
            ShareWay::OpenIpc => (false, true),
            ShareWay::ImportHandle => (false, library == Some(PYTORCH)),
            ShareWay::Other => (false, false),
        };
        if exports || imports {
            let usage = self.usage(share.gpu);
            usage.exports |= exports;
            usage.imports_in_context |= imports;
        }
    }

    /// Whether the process's context on a GPU serves an import.
    pub(crate) fn imports_in_context(&self, usage: &Usage) -> bool {
        usage.imports_in_context || self.imports_in_unknown_way(usage)
    }

    /// Whether it imported there, not through NCCL, under a recorder that wrote no `share` lines.
    pub(crate) fn imports_in_unknown_way(&self, usage: &Usage) -> bool {
        let imports = || usage.rows.iter().filter(|(key, _)| key.0 == Kind::Imported);
        let by_nccl = |site| self.library(site) == Some(NCCL);
        let only_nccl = imports().next().is_some() && imports().all(|(key, _)| by_nccl(key.1));
        self.shares.is_empty() && usage.totals.imports > 0 && !only_nccl
    }
}
