//! Allocations, frees and shares: finds the caller, and tells the ledger.

use gpuwatch_trace::{Kind, Record, Share, ShareWay};

use super::Call;
use crate::journal::Priority;
use crate::ledger::{Block, Release, Space, TensorReport};
use crate::sources::cuda;
use crate::stack::{self, Label, Rarity, native};
use crate::state::ledger_state::{Caller, Decoded, Request};

const LARGE_BLOCK: u64 = 2 << 20;

impl Call {
    #[inline(always)]
    fn caller(&self, label: &Label, native: &[usize]) -> Caller<impl FnOnce() -> Decoded> {
        let (fingerprint, from_python) = stack::fingerprint(label, native);
        let site = move || {
            let site = self
                .sites
                .here(label, fingerprint, native, Rarity::Ordinary);
            (site, self.sites.place(site))
        };
        Caller {
            fingerprint,
            from_python,
            site,
        }
    }

    /// Records a request to the driver. `key` names the block, if the request succeeded.
    #[inline]
    pub fn requested(&self, request: Request, space: Space, key: Option<u64>) {
        if self.status == cuda::OUT_OF_MEMORY {
            return self.refused(request, None);
        }
        // A request for no bytes can succeed with a null address, and is no block.
        let (true, Some(key @ 1..)) = (self.succeeded(), key) else {
            return;
        };
        let budgets = &self.journal.budgets;
        let has_line = budgets.lines.take();
        let unwind = has_line
            || match request.kind {
                // These come at the rate of tensors, and are the framework's own.
                Kind::Pool => false,
                // NCCL's buffers must be told from PyTorch's chunks, of which there are thousands.
                Kind::Virtual => true,
                _ if request.bytes < LARGE_BLOCK => budgets.small_unwinds.take(),
                _ => budgets.large_unwinds.take(),
            };
        let native = if unwind { native::unwind() } else { Vec::new() };
        let mut label = if has_line {
            self.thread.fresh_label()
        } else {
            self.thread.label()
        };
        if self.captures.any() {
            label = label.while_capturing();
        }
        if has_line && label.main {
            self.identity.refresh(None);
        }
        let caller = self.caller(&label, &native);
        self.ledger
            .allocated((space, key), request, caller, has_line);
    }

    /// Records the outcome of freeing a block that was taken from the ledger.
    #[inline]
    pub fn freed(&self, space: Space, key: u64, block: Option<Block>) {
        let how = Release::by(self.thread.label().autograd);
        match (self.succeeded(), block) {
            (true, Some(block)) => self.ledger.freed(block, how),
            (false, Some(block)) => self.ledger.put_back(space, key, block),
            (_, None) => {}
        }
    }

    /// For a tensor that could not be queued.
    pub fn tensor(&self, report: TensorReport) {
        let mut label = self.thread.label();
        if report.bytes > 0 && stack::is_unnamed_autograd(&label) {
            label = self.thread.relabel(true);
        }
        let caller = || self.caller(&label, &[]);
        self.ledger.enter_tensor(&label, caller, report);
    }

    /// An export or import of memory, which can be what a context is for.
    pub fn shared(&self, way: ShareWay) {
        let gpu = self.current_context().map(|context| context.gpu);
        let (fingerprint, _) = stack::fingerprint(&self.thread.label(), &[]);
        if self.firsts.shares.is_new((way, gpu, fingerprint)) {
            let (site, t) = (self.rare_site(), self.journal.now());
            let line = Record::Share(Share { t, way, gpu, site });
            self.journal.push(Priority::Event, &line);
        }
    }
}
