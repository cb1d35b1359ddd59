//! Puts redacted copies in the place of a job's traces.

use std::cell::OnceCell;

use super::Job;
use crate::Trace;
use crate::fold::Redactor;

impl<'a> Job<'a> {
    /// `copies` only keeps the copies alive for as long as the job.
    pub fn redact(&mut self, copies: &'a OnceCell<Vec<Trace>>) {
        let ids = self.listed.iter().copied().chain(0..self.procs.len());
        let mut redactor = Redactor::new(ids.map(|id| self[id].trace));
        let copies = copies.get_or_init(|| {
            self.procs
                .iter()
                .map(|proc| redactor.trace(proc.trace))
                .collect()
        });
        for (proc, copy) in self.procs.iter_mut().zip(copies) {
            proc.trace = copy;
        }
        // The user or the launcher may have named a run. A trace's id is random.
        for plan in &mut self.plans {
            let headers = plan.members.iter().map(|&id| &copies[id].header);
            let eldest = headers.min_by_key(|header| (header.unix_us, &header.id));
            plan.id = eldest
                .map(|header| header.id.chars().take(8).collect())
                .unwrap_or_default();
        }
    }
}
