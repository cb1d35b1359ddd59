//! A census: roles, holders and modules.

use gpuwatch_analysis::{Census, Report};
use serde_json::{Value, json};

use super::parts::site;
use crate::render::census::CensusTables;

const MOST_HOLDERS: usize = 40;
const MOST_GROUPS: usize = 8;

pub fn census(report: &Report, census: &Census) -> Value {
    let (named, rest) = census
        .holders
        .split_at(census.holders.len().min(MOST_HOLDERS));
    let holders = named.iter().map(|holder| {
        json!({
            "name": holder.name, "bytes": holder.bytes, "tensors": holder.tensors,
            "roles": holder.roles, "through": holder.through, "stale": holder.stale,
            "function": holder.function, "site": site(holder.site.as_ref()),
        })
    });
    let groups = census.groups.iter().take(MOST_GROUPS);
    let mut gpus = report.gpus.iter();
    let gpu = gpus.find(|gpu| gpu.uuid.is_some() && gpu.uuid == census.gpu);
    json!({
        "title": CensusTables::new(census).title,
        "bytes": census.tensor_bytes,
        "capacity": gpu.and_then(|gpu| gpu.total_bytes),
        "roles": census.roles,
        "holders": Vec::from_iter(holders),
        "more": {"count": rest.len(), "bytes": rest.iter().map(|holder| holder.bytes).sum::<u64>()},
        "unnamed": census.tensor_bytes - census.named_bytes,
        "modules": census.modules,
        "groups": Vec::from_iter(groups.filter(|group| group.bytes >= census.tensor_bytes / 100)),
    })
}
