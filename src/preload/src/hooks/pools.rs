//! Hooks on stream-ordered pools. Their blocks belong to no context, and outlive their pool.

use gpuwatch_trace::{Kind, Ordinal};

use super::{Outcome, Pointer, on_release, on_success, on_use};
use crate::driver::{self, Handle, Placement};
use crate::ledger::Space;
use crate::recorder::{self, Call, Request};
use crate::system::lock;

/// The null, legacy and per-thread streams, which mean the current context.
const LAST_IMPLICIT_STREAM: Handle = 2;

fn gpu_of_stream(call: &Call, stream: Handle, block: Option<u64>) -> Option<Ordinal> {
    let own = (stream > LAST_IMPLICIT_STREAM).then(|| driver::context_of_stream(stream));
    match own.flatten() {
        // A green context's handle may not be known, and its GPU need not be the current one.
        Some(handle) => (call.known_context(handle).map(|context| context.gpu))
            .or_else(|| block.and_then(driver::gpu_of_pointer)),
        None => call.current_context().map(|context| context.gpu),
    }
}

/// Where a pool's memory is: on a GPU, or with `Some(None)` on the host.
fn place_of_pool(call: &Call, pool: Handle, block: Option<u64>) -> Option<Option<Ordinal>> {
    if let Some(&place) = lock(&call.recorder.pools).get(&pool) {
        return Some(place);
    }
    // A default pool: the program got it by a call that is not hooked.
    let mut gpus = 0..driver::device_count().unwrap_or(0);
    let gpu = (block.and_then(driver::gpu_of_pointer))
        .or_else(|| gpus.find(|&gpu| driver::standing_pools(gpu).contains(&Some(pool))))?;
    lock(&call.recorder.pools).insert(pool, Some(gpu));
    Some(Some(gpu))
}

#[inline(always)]
pub fn allocate(
    out: Pointer<u64>,
    bytes: u64,
    pool: Option<Handle>,
    stream: Handle,
) -> impl FnOnce(Outcome) {
    on_use(move |call| {
        // After any other failure the handles may be bad, and must not be passed on.
        if call.status != driver::OUT_OF_MEMORY && !call.succeeded() {
            return;
        }
        let address = out.result(call.status);
        let (kind, gpu) = match pool.and_then(|pool| place_of_pool(call, pool, address)) {
            Some(None) => (Kind::Pinned, None),
            Some(gpu) => (Kind::Pool, gpu),
            None => (Kind::Pool, gpu_of_stream(call, stream, address)),
        };
        call.requested(
            Request {
                kind,
                gpu,
                bytes,
                owner: None,
            },
            Space::Device,
            address,
        );
    })
}

pub fn create(out: Pointer<Handle>, properties: Pointer<Placement>) -> impl FnOnce(Outcome) {
    on_success(move |call| {
        if let Some((pool, placement)) = out.result(call.status).zip(properties.input(call.status))
        {
            lock(&call.recorder.pools).insert(pool, placement.gpu());
        }
    })
}

pub fn trim(pool: Handle) -> impl FnOnce(Outcome) {
    on_release(move |call| {
        if call.succeeded()
            && let Some(Some(gpu)) = place_of_pool(call, pool, None)
        {
            call.recorder.pool_trimmed(gpu);
        }
    })
}

/// The pool leaves the table before the call, so that no refusal asks the driver about a dead one.
pub fn destroy(pool: Handle) -> impl FnOnce(Outcome) {
    let place = recorder::current().and_then(|recorder| lock(&recorder.pools).remove(&pool));
    on_release(move |call| match (call.succeeded(), place) {
        (true, Some(Some(gpu))) => call.recorder.pool_trimmed(gpu),
        (false, Some(place)) => drop(lock(&call.recorder.pools).insert(pool, place)),
        _ => {}
    })
}
