//! All that grows in one process on one GPU. Every finding takes its figures from here.

use gpuwatch_trace::{Kind, SiteId, Through};

use super::steps::turns_in_step;
use super::{Growth, Pace, Shape, communicators, find, gathered, leading};
use crate::fold::{Refused, RowKey, Usage};
use crate::{Census, NamedHolder, Trace};

#[derive(Default)]
pub(crate) struct Growing<'a> {
    /// The largest gain first.
    pub rows: Vec<Growth<'a>>,
    /// What a census has found to keep it.
    pub keeper: Option<NamedHolder>,
}

impl<'a> Growing<'a> {
    /// At the end of a trace.
    pub fn at_end(trace: &'a Trace, usage: &'a Usage) -> Self {
        let rows = find(trace, usage, trace.progress, false);
        Self { rows, keeper: None }
    }

    /// What was still held at a refusal, apart from what is stale or the running call's.
    pub fn at_refusal(
        trace: &'a Trace,
        usage: &'a Usage,
        refused: &Refused,
        census: Option<&Census>,
    ) -> Self {
        let mut rows = find(trace, usage, refused.when, true);
        let sites = Vec::from_iter(rows.iter().map(|row| row.key.1));
        rows.retain_mut(|growth| {
            let held = refused.rows.iter().find(|row| row.0 == growth.key);
            let passing = census.map_or(0, |census| census.passing(growth.key, &sites));
            let lasting = held.map_or(0, |row| row.1).saturating_sub(passing);
            let before = growth.gained;
            // A row that asks for more in each step may hold nothing between them.
            if !matches!(growth.shape, Shape::Communicators) && (lasting > 0 || passing > 0) {
                growth.gained = before.min(lasting);
            }
            let is_refuted = growth.shape != Shape::Lengthening
                && census.is_some_and(|census| gathered::is_from_one_step(census, growth.key));
            growth.gained > 0 && passing < before / 2 && !is_refuted
        });
        // The failed step added nothing that lasts.
        let fitted = refused
            .record
            .step
            .iter()
            .flat_map(|step| [step.trained, step.finished]);
        for fitted in fitted.filter(|&steps| steps > 0) {
            let one_more = rows
                .iter_mut()
                .filter(|row| row.pace.steps == fitted.checked_add(1));
            one_more.for_each(|row| row.pace.steps = Some(fitted));
        }
        for seen in census
            .into_iter()
            .flat_map(|it| gathered::find(trace, usage, refused, it))
        {
            match rows.iter_mut().find(|row| row.key == seen.key) {
                Some(row) => row.gained = seen.gained,
                None => rows.push(seen),
            }
        }
        rows.sort_by_key(|row| std::cmp::Reverse(row.gained));
        let mut growing = Self { rows, keeper: None };
        let keeper = census.and_then(|it| it.keeper(&growing.tensor_sites(), growing.gained()));
        growing.keeper = keeper.cloned();
        // The layers of models that are built one after another are no steps.
        let has_steps = trace.steps.as_ref().is_some_and(|it| it.finished > 0);
        if !has_steps && keeper.is_some_and(|it| it.record.models > 1) {
            growing
                .rows
                .iter_mut()
                .for_each(|row| row.pace = Pace::default());
        }
        growing
    }

    pub fn has(&self, key: RowKey) -> bool {
        self.rows.iter().any(|row| row.key == key)
    }

    /// The same, but communicators stand for all of NCCL's rows.
    pub fn covers(&self, trace: &Trace, key: RowKey) -> bool {
        let are_leaking = self
            .rows
            .iter()
            .any(|row| row.shape == Shape::Communicators);
        self.has(key) || are_leaking && communicators::is_nccl(trace, key)
    }

    pub fn tensor_sites(&self) -> Vec<Option<SiteId>> {
        let tensors = self.rows.iter().filter(|row| row.key.0 == Kind::Tensor);
        tensors.map(|row| row.key.1).collect()
    }

    /// Finds the keeper in a census that may have seen only the start of the leak. The running
    /// step's graph may then be larger, but not larger than a step, or than in the census before.
    pub fn ask(&mut self, trace: &Trace, census: &Census, before: Option<&Census>) {
        let sites = self.tensor_sites();
        let share = |holder: &NamedHolder| holder.bytes_from(|site| sites.contains(&site));
        // In the first step nothing has been kept from another yet.
        let first_peak = trace.fitted.iter().map(|size| size.base + size.peak).min();
        let is_early = first_peak.is_some_and(|peak| census.tensor_bytes < peak);
        let step = trace.fitted.iter().map(|size| size.forward).min();
        let few_steps = self
            .pace()
            .per_step
            .map_or(0, |each| each.saturating_mul(5) / 2);
        let gain = |holder: &&NamedHolder| {
            let mut earlier = before.into_iter().flat_map(|before| &before.holders);
            let same =
                earlier.find(|old| (&old.name, old.through) == (&holder.name, holder.through));
            let is_one_step = holder.through == Through::Graph
                && !holder.path.is_many()
                && Some(holder.roles.activations / 2) < step;
            match is_one_step || share(holder) < few_steps || is_early && holder.tensors < 3 {
                true => 0,
                false => share(holder).saturating_sub(same.map_or(0, share)),
            }
        };
        let lasting = || census.holders.iter().filter(|holder| holder.is_lasting());
        let all: u64 = lasting().map(|holder| gain(&holder)).sum();
        let keeper = lasting().max_by_key(gain);
        self.keeper = keeper.filter(|keeper| gain(keeper) > all / 4).cloned();
    }

    /// The largest row of the line that gained the most.
    pub fn lead(&self) -> Option<&Growth<'a>> {
        self.rows.get(leading(&self.rows))
    }

    /// Where the keeper has about what the rows gained, its figure is the one that was measured.
    pub fn gained(&self) -> u64 {
        let rows: u64 = self.rows.iter().map(|row| row.gained).sum();
        let is_all = |keeper: &&NamedHolder| {
            let has_models = keeper.record.models > 1 && keeper.bytes > rows;
            has_models || keeper.bytes.abs_diff(rows) <= rows / 6
        };
        self.keeper
            .as_ref()
            .filter(is_all)
            .map_or(rows, |keeper| keeper.bytes)
    }

    pub fn pace(&self) -> Pace {
        let lead = self.lead().map(|lead| lead.pace).unwrap_or_default();
        let steps = lead.steps.unwrap_or(0);
        // A row of another loop, or one whose gain is unsteady, must be too small to matter.
        let in_step = self.rows.iter().filter_map(|row| {
            let (own, each) = row.pace.steps.zip(row.pace.per_step)?;
            Some((row.gained, (each as f64 * turns_in_step(own, steps)) as u64))
        });
        let (covered, each) = in_step.fold((0, 0), |sum, row| (sum.0 + row.0, sum.1 + row.1));
        let all: u64 = self.rows.iter().map(|row| row.gained).sum();
        let is_known = lead.per_step.is_some() && each > 0 && covered >= all - all / 14;
        // Where two loops share their lines, the count is one's and the gain is the other's.
        if is_known && each.saturating_mul(steps.saturating_sub(2)) / 2 > all {
            return Pace::default();
        }
        Pace {
            per_step: is_known.then_some(each),
            ..lead
        }
    }

    /// Bytes in each second.
    pub fn rate(&self) -> Option<f64> {
        let rates = self.rows.iter().filter_map(|row| row.rate);
        Some(rates.sum()).filter(|&rate| rate > 0.0)
    }
}
