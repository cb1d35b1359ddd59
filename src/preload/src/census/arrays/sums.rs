//! Sums arrays into the rows and groups of the trace's line.

use std::cmp::Reverse;
use std::hash::Hash;

use gpuwatch_trace::{Arrays, Census, CensusGroup, CensusRow, Ordinal};

use super::Found;
use super::libraries::{Array, Place};
use crate::census::holders::HolderId;
use crate::hash::Map;

const MOST_HOLDERS: usize = 200;
const MOST_GROUPS: usize = 64;

/// Each key with its bytes and its count, the largest first.
fn totals<K: Hash + Eq + Ord + Copy>(all: impl Iterator<Item = (K, u64)>) -> Vec<(K, u64, u64)> {
    let mut sums = Map::<K, (u64, u64)>::default();
    for (key, bytes) in all {
        let sum = sums.entry(key).or_default();
        *sum = (sum.0.saturating_add(bytes), sum.1 + 1);
    }
    let mut sorted = Vec::from_iter(sums.into_iter().map(|(key, sum)| (key, sum.0, sum.1)));
    sorted.sort_by_key(|&(key, bytes, _)| (Reverse(bytes), key));
    sorted
}

/// The line without its holders, and those that its rows refer to. Arrays on the host count only
/// in a job that has no others.
pub fn sum<'a>(
    all: impl Iterator<Item = &'a Found> + Clone,
    only_gpu: Option<Ordinal>,
) -> (Census, Vec<HolderId>) {
    let has = |place| all.clone().any(|it| it.0.place == place);
    let on_host = has(Place::Host) && all.clone().all(|it| it.0.place == Place::Host);
    let arrays = match only_gpu {
        _ if on_host => Arrays::OnHost,
        None if has(Place::Gpu(None)) => Arrays::Spread,
        _ => Arrays::OnGpu,
    };
    let counted = all.filter(|it| on_host || it.0.place != Place::Host);
    let form = |array: &'a Array| {
        let gpu = match (arrays, array.place) {
            (Arrays::OnGpu, Place::Gpu(gpu)) => gpu.or(only_gpu),
            _ => None,
        };
        (
            gpu.unwrap_or(0),
            array.shape.as_slice(),
            array.dtype.as_str(),
        )
    };

    let mut groups = totals(counted.clone().map(|it| (form(&it.0), it.0.bytes)));
    groups.truncate(MOST_GROUPS);
    let holders = totals(counted.clone().filter_map(|it| Some((it.1?, it.0.bytes))));
    let holders = Vec::from_iter(holders.into_iter().take(MOST_HOLDERS).map(|it| it.0));
    let group_places = Map::from_iter(groups.iter().map(|it| it.0).zip(0..));
    let holder_places = Map::from_iter(holders.iter().zip(0..));
    let rows = totals(counted.map(|(array, holder)| {
        let (form, holder) = (
            form(array),
            holder.and_then(|it| holder_places.get(&it).copied()),
        );
        (
            (form.0, holder, group_places.get(&form).copied()),
            array.bytes,
        )
    }));

    let row = |((gpu, holder, group), bytes, tensors)| CensusRow {
        gpu,
        holder,
        group,
        bytes,
        tensors,
        ..CensusRow::default()
    };
    let group = |((gpu, shape, dtype), bytes, count): ((_, &[u64], &str), _, _)| CensusGroup {
        gpu,
        shape: shape.into(),
        dtype: dtype.into(),
        count,
        bytes,
        ..CensusGroup::default()
    };
    let census = Census {
        arrays: Some(arrays),
        rows: rows.into_iter().map(row).collect(),
        groups: groups.into_iter().map(group).collect(),
        ..Census::default()
    };
    (census, holders)
}
