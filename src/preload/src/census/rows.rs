//! Sums the blocks into the rows and groups of the trace's line.

use std::cmp::Reverse;

use gpuwatch_trace::{CensusGroup, CensusRow, Ordinal, SiteId, TensorRole};

use super::blocks::{Block, Blocks, Claim, Likeness};
use super::holders::HolderId;
use crate::hash::Map;
use crate::ledger::Birth;

const MOST_ROWS: usize = 4000;
const MOST_GROUPS: usize = 64;

type GroupKey<'p> = (Ordinal, Option<TensorRole>, Likeness<'p>);
/// A GPU, a site and a holder's place.
type Origin = (Ordinal, Option<SiteId>, Option<u32>);
/// With a role, a module's place and a group's.
type RowKey = (Origin, Option<TensorRole>, Option<u32>, Option<u32>);

/// Bytes and counts.
struct Sums<K>(Map<K, (u64, u64)>);

impl<K: std::hash::Hash + Eq> Sums<K> {
    fn add(&mut self, key: K, bytes: u64, count: u64) {
        if self.0.try_reserve(1).is_ok() {
            let sum = self.0.entry(key).or_default();
            *sum = (sum.0 + bytes, sum.1 + count);
        }
    }

    fn largest_first(self) -> Vec<(K, (u64, u64))> {
        let mut all = Vec::from_iter(self.0);
        all.sort_unstable_by_key(|entry| Reverse(entry.1));
        all
    }
}

fn group_key<'p>(block: &Block<'p>) -> GroupKey<'p> {
    (
        block.live.gpu,
        block.claim.and_then(|claim| claim.role),
        block.like,
    )
}

fn groups<'p>(blocks: &Blocks<'p>) -> Vec<(GroupKey<'p>, CensusGroup)> {
    let mut sums = Sums(Map::default());
    for block in blocks.all.iter().filter(|block| block.like.form.is_some()) {
        sums.add(group_key(block), block.live.bytes, 1);
    }
    let describe = |(key, (bytes, count)): (GroupKey<'p>, _)| {
        let (gpu, role, like) = key;
        let ((shape, dtype), _) = blocks
            .forms
            .iter()
            .find(|form| Some(*form.1) == like.form)?;
        let group = CensusGroup {
            gpu,
            role,
            shape: shape.clone(),
            dtype: dtype.describe()?.trim_start_matches("torch.").into(),
            saved_by: like.saved_by.map(|node| node.name().into()),
            made_by: like.made_by.map(|node| node.name().into()),
            frozen: like.frozen,
            count,
            bytes,
        };
        Some((key, group))
    };
    sums.largest_first()
        .into_iter()
        .take(MOST_GROUPS)
        .filter_map(describe)
        .collect()
}

/// `holders` are those that the line lists. Past the limit, the smallest rows lose their sites.
pub fn sum(blocks: &Blocks, holders: &[HolderId]) -> (Vec<CensusRow>, Vec<CensusGroup>) {
    let (keys, groups): (Vec<_>, _) = groups(blocks).into_iter().unzip();
    let group_places = Map::from_iter(keys.into_iter().zip(0..));
    let holder_places = Map::from_iter(holders.iter().zip(0..));
    let (mut sums, mut births) = (Sums::<RowKey>(Map::default()), Map::<_, Vec<_>>::default());
    for block in &blocks.all {
        let (live, padding) = (&block.live, u64::from(block.padding));
        let Claim {
            holder,
            role,
            module,
        } = block.claim.unwrap_or_default();
        let origin = (
            live.gpu,
            live.site,
            holder.and_then(|it| holder_places.get(&it).copied()),
        );
        let group = group_places.get(&group_key(block)).copied();
        sums.add((origin, role, module, group), live.bytes - padding, 1);
        if padding > 0 {
            sums.add((origin, Some(TensorRole::Other), None, None), padding, 0);
        }
        let known = births.entry(origin).or_default();
        if known.try_reserve(1).is_ok() {
            known.push(live.birth);
        }
    }
    for live in &blocks.passed_over {
        sums.add(
            ((live.gpu, live.site, None), None, None, None),
            live.bytes,
            1,
        );
    }
    let born = Map::from_iter(
        births
            .into_iter()
            .map(|(origin, all)| (origin, Birth::of_all(all))),
    );
    let (mut rows, mut rest) = (sums.largest_first(), Sums(Map::default()));
    for (((gpu, _, holder), role, module, _), sum) in rows.drain(MOST_ROWS.min(rows.len())..) {
        rest.add(((gpu, None, holder), role, module, None), sum.0, sum.1);
    }
    let row = |((origin, role, module, group), (bytes, tensors)): (RowKey, _)| CensusRow {
        gpu: origin.0,
        site: origin.1,
        holder: origin.2,
        role,
        module,
        group,
        born: born.get(&origin).cloned().flatten(),
        bytes,
        tensors,
    };
    (
        rows.into_iter()
            .chain(rest.largest_first())
            .map(row)
            .collect(),
        groups,
    )
}
