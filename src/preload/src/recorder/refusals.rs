//! Refusals: everything that can be known at the moment that a request fails for want of memory.

use gpuwatch_trace::{Kind, Nvml, Ordinal, Record, Refusal};

use super::{Call, Recorder, Request};
use crate::driver::{self, Handle};
use crate::journal::Tier;
use crate::ledger::Detail;
use crate::stack::{Rarity, python};
use crate::system::{host, lock, procfs};

impl Call {
    /// The call states no size, and the driver lacked memory of its own to carry it out.
    #[cold]
    pub fn refused_without_size(&self) {
        let gpu = self.current_context().map(|context| context.gpu);
        self.refused(
            Request {
                kind: Kind::Driver,
                gpu,
                bytes: 0,
                owner: None,
            },
            None,
        );
    }

    /// `torch` is what PyTorch's allocator has allocated and reserved, if the error is its own.
    #[cold]
    pub fn refused(&self, request: Request, torch: Option<(u64, u64)>) {
        let recorder = self.recorder;
        let Request {
            kind, gpu, bytes, ..
        } = request;
        let (t, site) = (recorder.now(), self.rare_site());
        let totals = gpu
            .map(|gpu| recorder.books().ledger.totals(gpu).clone())
            .unwrap_or_default();
        let torch = torch.or(totals
            .tensors
            .map(|tensors| (tensors.allocated, tensors.reserved)));
        let uses_pools =
            kind == Kind::Pool || gpu.is_some_and(|gpu| recorder.books().ledger.uses_pools(gpu));
        let is_current = gpu.is_some()
            && driver::current_gpu().or_else(|| Some(self.current_context()?.gpu)) == gpu;
        let memory = is_current.then(driver::memory_info).flatten();
        let mut refusal = Refusal {
            t,
            gpu,
            kind,
            call: self.name.to_owned(),
            bytes,
            site,
            tid: self.thread.label().tid,
            free_bytes: memory.map(|(free, _)| free),
            total_bytes: memory.map(|(_, total)| total),
            allocated: torch.map(|(allocated, _)| allocated),
            reserved: torch.map(|(_, reserved)| reserved),
            pool_reserved: gpu
                .filter(|_| uses_pools)
                .and_then(|gpu| recorder.pool_reserved(gpu)),
            backing: gpu.and_then(|gpu| {
                let mappings = lock(&recorder.mappings).all()?;
                recorder.books().ledger.backing(gpu, &mappings)
            }),
            ..Refusal::default()
        };
        recorder.books().tensors.watch_for_grant(&refusal);
        let budget = if kind == Kind::Tensor {
            &recorder.budgets.errors
        } else {
            &recorder.budgets.refusals
        };
        if !budget.take() {
            return recorder.books().hold(recorder, refusal);
        }

        recorder.notice_environment(None);
        refusal.nvml = gpu.and_then(|gpu| recorder.holders(gpu, refusal.pool_reserved));
        let label = self.thread.label();
        if !label.main && (label.autograd || python::fingerprint().is_none()) {
            refusal.main_site = recorder
                .on_writer_thread(|recorder| recorder.main_thread_site(Rarity::Rare))
                .flatten();
        }
        if kind == Kind::Pinned {
            recorder.on_writer_thread(|recorder| {
                recorder.journal.push(
                    Tier::Event,
                    &Record::Host(Box::new(host::measure(recorder.now()))),
                )
            });
        }

        let mut books = recorder.books();
        books.drop_held();
        let sampled = books.sample_as_of(t, recorder, Tier::Vital, Detail::Complete);
        refusal.skipped = books.skipped_refusals;
        if sampled
            && recorder
                .journal
                .push(Tier::Vital, &Record::Refusal(Box::new(refusal.clone())))
        {
            books.skipped_refusals = 0;
        } else {
            books.hold(recorder, refusal);
        }
        drop(books);
        recorder.flush(&recorder.budgets.event_waits);
    }
}

impl Recorder {
    /// The lock keeps a pool from being destroyed while the driver is asked about it.
    fn pool_reserved(&self, gpu: Ordinal) -> Option<u64> {
        let known = lock(&self.pools);
        let made = known
            .iter()
            .filter(|(_, place)| **place == Some(gpu))
            .map(|(&pool, _)| pool);
        let mut pools: Vec<Handle> = made
            .chain(driver::standing_pools(gpu).into_iter().flatten())
            .collect();
        pools.sort_unstable();
        pools.dedup();
        let sizes = pools.iter().map(|&pool| driver::pool_reserved(pool));
        sizes.reduce(|sum, size| sum?.checked_add(size?))?
    }

    /// Who is on a GPU now, with what `/proc` says of those pids.
    pub(super) fn holders(&self, gpu: Ordinal, pool_reserved: Option<u64>) -> Option<Nvml> {
        const MOST_DESCRIBED: usize = 64;
        let mut nvml = self.survey_now(gpu, pool_reserved)?;
        let pids: Vec<u32> = nvml
            .processes
            .iter()
            .flatten()
            .map(|process| process.pid)
            .take(MOST_DESCRIBED)
            .collect();
        let described = self.on_writer_thread(move |_| {
            let pids = pids.into_iter().filter(|_| procfs::is_ours());
            pids.map(procfs::describe).collect::<Vec<_>>()
        });
        for (process, local) in nvml
            .processes
            .iter_mut()
            .flatten()
            .zip(described.unwrap_or_default())
        {
            process.local = local;
        }
        Some(nvml)
    }
}
