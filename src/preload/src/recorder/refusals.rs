//! Refusals: everything that can be known at the moment that a request fails for want of memory.

use gpuwatch_trace::{Kind, Record, Refusal};

use super::Call;
use crate::journal::Priority;
use crate::sources::{cuda, host};
use crate::stack::{Rarity, native};
use crate::state::censuses::{RAISED, Raised};
use crate::state::ledger_state::Request;

impl Call {
    /// The call states no size, and the driver lacked memory of its own to carry it out.
    #[cold]
    pub fn refused_without_size(&self) {
        let gpu = self.current_context().map(|context| context.gpu);
        self.refused(Request::new(Kind::Driver, gpu, 0), None);
    }

    /// `torch` is what PyTorch's allocator has allocated and reserved, if the error is its own.
    #[cold]
    pub fn refused(&self, request: Request, torch: Option<(u64, u64)>) {
        let (recorder, journal) = (self.recorder, self.journal);
        let mut refusal = self.describe_refusal(request, torch);
        self.ledger.watch_for_grant(&refusal);
        let (site, label) = (refusal.site, self.thread.label());
        if request.kind == Kind::Tensor {
            self.ledger
                .note_error(&mut refusal, self.sites.place(site), &label);
        }
        RAISED.set(torch.map(|(allocated, _)| Raised { site, allocated }));
        let budget = match request.kind {
            Kind::Tensor => &journal.budgets.errors,
            _ => &journal.budgets.refusals,
        };
        if !budget.take() {
            return self.ledger.hold_refusal(refusal);
        }

        self.identity.refresh(None);
        refusal.nvml = request
            .gpu
            .and_then(|gpu| recorder.occupants(gpu, refusal.pool_reserved));
        if !label.main {
            let main_site = || recorder.sites.of_main_thread(Rarity::Rare);
            refusal.main_site = journal.on_writer_thread(main_site);
        }
        if request.kind == Kind::Pinned {
            journal.on_writer_thread(|| {
                let line = Record::Host(Box::new(host::measure(journal.now())));
                Some(journal.push(Priority::Event, &line))
            });
        }
        self.ledger.write_refusal(refusal);
        journal.flush();
    }

    /// What can be known without waiting for another thread.
    fn describe_refusal(&self, request: Request, torch: Option<(u64, u64)>) -> Refusal {
        let Request { kind, gpu, .. } = request;
        let t = self.journal.now();
        let (site, tensor) = if kind == Kind::Tensor {
            let calls = native::unwind_up_to(native::TO_THE_OPERATOR);
            (
                self.sites.with_native(self.thread, &calls),
                self.thread.making.get().if_among(&calls),
            )
        } else {
            (self.rare_site(), None)
        };
        let tensors = gpu.and_then(|gpu| self.ledger.totals(gpu).tensors);
        let torch = torch.or(tensors.map(|tensors| (tensors.allocated, tensors.reserved)));
        let uses_pools =
            |&gpu: &_| kind == Kind::Pool || self.ledger.read(|ledger| ledger.uses_pools(gpu));
        let is_current = gpu.is_some()
            && cuda::current_gpu().or_else(|| Some(self.current_context()?.gpu)) == gpu;
        let (free_bytes, total_bytes) = is_current.then(cuda::memory_info).flatten().unzip();
        let (allocated, reserved) = torch.unzip();
        Refusal {
            t,
            gpu,
            kind,
            call: self.name.to_owned(),
            bytes: request.bytes,
            site,
            tid: self.thread.label().tid,
            free_bytes,
            total_bytes,
            allocated,
            reserved,
            tensor,
            pool_reserved: gpu
                .filter(uses_pools)
                .and_then(|gpu| self.pools.reserved_on(gpu)),
            backing: gpu.and_then(|gpu| {
                let mappings = self.mappings.all()?;
                self.ledger.read(|ledger| ledger.backing(gpu, &mappings))
            }),
            ..Refusal::default()
        }
    }
}
