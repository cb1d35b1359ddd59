//! What to say of a refusal in a library's own pool, and what to change.

use std::cmp::Reverse;

use gpuwatch_trace::Arrays;

use super::Remedy;
use super::blame::Explanation;
use crate::fold::Refused;
use crate::frameworks::pools::{Setting, library};
use crate::words::{MIB, bytes, count};
use crate::{Census, NamedHolder};

/// The variable with the most arrays, if it has a quarter of them and that is not a trifle.
pub(crate) fn holder(census: &Census) -> Option<&NamedHolder> {
    let largest = census.holders.first().filter(|_| census.arrays.is_some())?;
    (largest.bytes >= (census.tensor_bytes / 4).max(MIB)).then_some(largest)
}

/// Such as "its arrays took 5.0 GiB; `replay` had 4.0 GiB, and the largest were 1 array of ...".
pub(crate) fn contents(census: &Census) -> Option<String> {
    let place = match census.arrays? {
        Arrays::OnGpu => "",
        Arrays::OnHost => " on the host",
        Arrays::Spread => " on all its GPUs",
    };
    let mut text = format!("its arrays{place} took {}", bytes(census.tensor_bytes));
    if let Some(holder) = holder(census) {
        text += &format!(", {} of it in `{}`", bytes(holder.bytes), holder.name);
    }
    if let Some(group) = census
        .groups
        .iter()
        .min_by_key(|group| Reverse(group.bytes))
    {
        let (arrays, size) = (count(group.count as usize, "array"), bytes(group.bytes));
        text += &format!(
            "; most is in {arrays} of {} {:?} ({size})",
            group.dtype, group.shape
        );
    }
    Some(text)
}

/// `free` is what the GPU had free.
pub(crate) fn explain(refused: &Refused, free: Option<u64>) -> Explanation {
    let pool = refused.pool.as_deref().cloned().unwrap_or_default();
    let library = library(pool.pool);
    let mut headline = format!("{} had no room", library.pool);
    // PyTorch's backend spells "no limit" as the largest number.
    match (
        pool.used_bytes,
        pool.limit_bytes.filter(|_| !refused.driver_refused),
    ) {
        (Some(used), Some(limit)) => {
            headline += &format!(", at {} of its limit of {}", bytes(used), bytes(limit))
        }
        (Some(used), None) => headline += &format!(", at {}", bytes(used)),
        (None, _) => {}
    }
    match free {
        _ if refused.driver_refused => headline += ", and the GPU had no more to give",
        Some(free) => headline += &format!(", with {} of the GPU free outside it", bytes(free)),
        None => {}
    }
    Explanation::new(headline, library.why, "", None)
}

/// None is known to be enough: nothing shows what the job would have asked for next.
pub(crate) fn remedies(
    refused: &Refused,
    census: Option<&Census>,
    size: Option<u64>,
    free: Option<u64>,
) -> Vec<Remedy> {
    let library = library(
        refused
            .pool
            .as_ref()
            .map_or(Default::default(), |it| it.pool),
    );
    let remedy = |&(id, text, code): &Setting| Remedy::new(text, code.map(Into::into)).named(id);
    let enlarge = library
        .enlarge
        .as_ref()
        .filter(|_| !refused.driver_refused)
        .map(remedy);
    let would_fit = free.zip(size).is_none_or(|(free, size)| free >= size);
    let (first, later) = if would_fit {
        (enlarge, None)
    } else {
        (None, enlarge)
    };
    let release = census
        .and_then(holder)
        .filter(|it| it.function.is_none() && Some(it.bytes) >= size);
    let release = release.map(|holder| {
        let text = format!(
            "make `{}` smaller, or delete it once it is no longer needed",
            holder.name
        );
        Remedy::new(text, None).named("free-holder")
    });
    let smaller = Remedy::new(
        "check the sizes at this line, and use a smaller batch or do the work in pieces",
        None,
    );
    let all = [
        first,
        release,
        Some(smaller.named("smaller-request")),
        later,
    ]
    .into_iter()
    .flatten();
    all.chain(library.others.iter().map(remedy)).collect()
}
