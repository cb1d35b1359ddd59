//! What is said of a refusal that a library's exception showed, whatever its cause.

use gpuwatch_trace::Pool;

use super::{Cause, Refusal};
use crate::Census;
use crate::findings::prelude::*;
use crate::memory::{census, refusals};
use crate::remedies::pool;

/// What the arrays were, and how the error reads.
pub(super) fn remarks(case: &Refusal, census: Option<&Census>, finding: &mut Finding) {
    let Some(refusal) = &case.refused.pool else {
        return;
    };
    if let Some(contents) = census.and_then(pool::contents) {
        finding.say(Label::What, contents);
    }
    let is_own = matches!(
        case.cause(),
        Cause::FrameworkPool | Cause::Growth | Cause::MemoryCap
    );
    if is_own && finding.holder.is_none() {
        finding.held_by(census.and_then(pool::holder).cloned());
    }
    if refusal.pool == Pool::PytorchNvml {
        finding.say(
            Label::Note,
            "PyTorch's failed assertion about NVML is this refusal: it could not list the GPU's \
             processes for its message, as on MIG and Jetson",
        );
    }
    finding.facts(json!({
        "pool": refusal.pool,
        "pool_limit_bytes": refusal.limit_bytes.filter(|_| !case.refused.driver_refused),
        "pool_used_bytes": refusal.used_bytes,
        "request_rounded": refusal.rounded && case.size == refusal.bytes,
    }));
}

/// For one on the host, or on one of several GPUs that the message does not name.
pub(super) fn describe_without_gpu(scope: Scope, case: &Refusal, finding: &mut Finding) {
    let census = census::at_refusal(&scope, case.id, case.refused);
    let explanation = pool::explain(case.refused, None);
    let (name, request) = (scope.name(case.id), refusals::describe(case.size, ""));
    finding.summary = format!("{name} was refused {request}: {}", explanation.headline);
    remarks(case, census.as_ref(), finding);
    finding.say(Label::Why, explanation.advice.why);
    finding.remedies = pool::remedies(case.refused, census.as_ref(), case.size, None);
}
