//! What a census shows to have been kept from one pass of the job's loop to the next.

use std::collections::BTreeMap;

use gpuwatch_trace::{Born, Kind, SiteId, TensorRole, Through};

use super::{Growth, LEAST_STEPS, Pace, Shape};
use crate::fold::{Refused, RowKey, Usage};
use crate::frameworks::holders;
use crate::memory::births::{is_gathering, is_lengthening, is_old, spacing};
use crate::memory::census::Part;
use crate::words::distinct;
use crate::{Census, NamedHolder, Trace};

/// How a part has grown, if it has.
fn shape(
    usage: &Usage,
    census: &Census,
    holder: Option<&NamedHolder>,
    part: &Part,
) -> Option<Shape> {
    if holder.is_some_and(|holder| !holder.is_lasting()) {
        return None;
    }
    if holder.is_some_and(|holder| holders::store(&holder.record).is_some()) {
        return Some(Shape::Lengthening);
    }
    let (born, row) = (part.born?, usage.rows.get(&(Kind::Tensor, part.site))?);
    // Inputs of varying sizes also set a new high now and then.
    if is_lengthening(born)
        && u64::from(born.gains) >= (row.steps - row.steps / 4).saturating_sub(1)
    {
        // The site's gains may be those of another holder, which keeps older tensors.
        let is_older = |it: &Part| it.site == part.site && it.born.is_some_and(is_old);
        let is_own = !census.parts().any(|(_, other)| is_older(other));
        return holder.filter(|_| is_own).map(|_| Shape::Lengthening);
    }
    // One model's gradients and state can be made in several steps, as each expert is first used.
    let is_a_models = matches!(
        part.role,
        Some(TensorRole::Gradients | TensorRole::Optimizer)
    );
    let is_gathered =
        |it: &Part| it.role == Some(TensorRole::Weights) && it.born.is_some_and(is_gathering);
    let gathers_models = holder.is_some_and(|it| it.parts.iter().any(is_gathered));
    // A few passes may be the crops or the views of one step, whose backward pass is yet to come.
    let has_graphs =
        holder.is_none_or(|it| it.through == Through::Graph && it.record.backward.is_none());
    let is_one_step = has_graphs && census.will_train() && u64::from(born.steps) < LEAST_STEPS;
    let has_trained = usage.rows.iter().any(|(_, row)| row.backward_frees > 0);
    (is_gathering(born) && (!is_a_models || gathers_models) && !is_one_step).then_some(
        if has_trained {
            Shape::Training
        } else {
            Shape::Inference
        },
    )
}

/// Whether all that lasts of a row was made in one step, so that the rest of its rise is stale.
pub(super) fn is_from_one_step(census: &Census, key: RowKey) -> bool {
    let is_lasting = |it: Option<&NamedHolder>| it.is_none_or(NamedHolder::is_lasting);
    let own = census
        .parts()
        .filter(|it| (Kind::Tensor, it.1.site) == key && is_lasting(it.0));
    let ages = own.map(|(_, part)| part.born.map(|born| [born.newest, born.oldest]));
    let ages: Option<Vec<_>> = ages.collect();
    ages.is_some_and(|ages| distinct(ages.into_iter().flatten()).len() == 1)
}

fn pace(born: Born, bytes: u64) -> Pace {
    let steps = (spacing(born) * f64::from(born.steps)).round() as u64;
    Pace {
        steps: Some(steps),
        per_step: bytes.checked_div(steps),
        jumps: false,
    }
}

/// A row for each site whose tensors holders have gathered.
pub(super) fn find<'a>(
    trace: &'a Trace,
    usage: &Usage,
    refused: &Refused,
    census: &Census,
) -> Vec<Growth<'a>> {
    let mut sites: BTreeMap<Option<SiteId>, (Shape, Option<Born>, u64)> = BTreeMap::new();
    for (holder, part) in census.parts() {
        if let Some(shape) = shape(usage, census, holder, part) {
            sites.entry(part.site).or_insert((shape, part.born, 0)).2 += part.bytes;
        }
    }
    let is_counted = trace.steps.as_ref().is_some_and(|steps| !steps.threads);
    let growth = |(site, (shape, born, gained)): (_, (_, Option<Born>, _))| {
        let born = born.filter(|_| is_counted && shape != Shape::Lengthening);
        Growth {
            key: (Kind::Tensor, site),
            stack: trace.stack(site),
            shape,
            gained,
            pace: born.map_or(Pace::default(), |born| pace(born, gained)),
            from: refused.when,
            until: refused.when,
            rate: None,
        }
    };
    sites.into_iter().map(growth).collect()
}
