//! Finds the batches, on any machines, that are parts of one launch.

use std::collections::BTreeMap;

use foldhash::HashSet;
use gpuwatch_trace::variables::{JOB_NAMES, MASTER_ADDR};

use super::batches::{Batch, LAUNCH_GAP, Signature};
use super::{Member, Place, Sets, place};
use crate::job::rank_env;

/// The batches that hold one position in a launch, such as "ranks 8 and up", the oldest first.
type Slot = Vec<usize>;

/// Joins in `attempts` the batches of one launch.
pub(super) fn join_batches(procs: &[Member], batches: &[Batch], attempts: &mut Sets) {
    let lead = |batch: usize| &procs[batches[batch].members[0]];
    // Places that every node has, such as `mp.spawn`'s indices, count as the node's own.
    let places = |batch: usize| {
        let members = batches[batch].members.iter().map(|&id| &procs[id]);
        let all = members.map(|proc| match proc.rank_env {
            Some(env) if env.rank.or(env.node).is_some() => (None, place(proc)),
            _ => (Some(proc.node), place(proc)),
        });
        all.collect::<Vec<_>>()
    };
    let mut launches: BTreeMap<Signature, BTreeMap<_, Slot>> = BTreeMap::new();
    for (index, batch) in batches.iter().enumerate() {
        let own = batch
            .signature
            .as_ref()
            .map(|(signature, _)| signature.clone());
        let signature = own.unwrap_or_else(|| rank_env::signature(lead(index).trace));
        let names_a_job = |&(name, value): &(&str, &str)| match name {
            // Spawned ranks that meet at another machine are part of a job that spans nodes.
            MASTER_ADDR => {
                !batch.places.is_empty() && value != "localhost" && !value.starts_with("127.")
            }
            _ => JOB_NAMES.contains(&name),
        };
        if batch.signature.is_some() || signature.iter().any(names_a_job) {
            let ranked =
                |(_, place): &(_, Option<Place>)| place.is_some() || batch.places.is_empty();
            let position = places(index).into_iter().filter(ranked).min();
            launches
                .entry(signature)
                .or_default()
                .entry(position)
                .or_default()
                .push(index);
        }
    }
    for slots in launches.into_values() {
        let mut slots: Vec<Slot> = slots.into_values().collect();
        for slot in &mut slots {
            let one_machine = slot
                .iter()
                .all(|&b| lead(b).machine == lead(slot[0]).machine);
            slot.sort_by_key(|&b| {
                if one_machine {
                    batches[b].first
                } else {
                    lead(b).trace.header.unix_us
                }
            });
        }
        slots.sort_by_key(|slot| std::cmp::Reverse(slot.len()));
        let mut found: Vec<(usize, HashSet<_>)> = Vec::new();
        for slot in slots {
            let in_step = slot.len() == found.len();
            let known = found.len();
            for (order, &batch) in slot.iter().enumerate() {
                let own = places(batch);
                let fits = |&index: &usize| {
                    let (other, taken) = &found[index];
                    let (a, b) = (&batches[batch], &batches[*other]);
                    let apart = a.first > b.last.saturating_add(LAUNCH_GAP)
                        || b.first > a.last.saturating_add(LAUNCH_GAP);
                    !(lead(batch).machine == lead(*other).machine && apart)
                        && own.iter().all(|place| {
                            place.1.is_none() && place.0.is_none() || !taken.contains(place)
                        })
                };
                let distance = |&index: &usize| {
                    let clock = |batch| lead(batch).trace.header.unix_us;
                    clock(batch).abs_diff(clock(found[index].0))
                };
                // Where every node saw as many launches, order decides and no clock is asked.
                let by_order = Some(order).filter(|_| in_step).filter(fits);
                match by_order.or_else(|| (0..known).filter(fits).min_by_key(distance)) {
                    Some(index) => {
                        attempts.join(
                            batches[batch].members[0],
                            batches[found[index].0].members[0],
                        );
                        found[index].1.extend(own);
                    }
                    None => found.push((batch, own.into_iter().collect())),
                }
            }
        }
    }
}
