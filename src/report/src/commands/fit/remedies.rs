//! Weighs remedies against the whole job, where it was refused too early to show a whole step.

use gpuwatch_analysis::{Detail, FindingId, Label, Rehearsal, Report};

use super::job::refusal;
use super::trial::Tried;

/// The larger card lacks this much of the job's peak. That is more than cuBLAS's handle and its
/// workspace, which a first backward pass makes at its very peak. A refused handle has no census.
const SHORT_BY: u64 = 48 << 20;

/// The run that would be refused at the job's peak, if it can say more than the `first` did.
pub fn rehearsal(first: &Tried, whole: &Tried, capacity: u64) -> Option<Rehearsal> {
    let (finding, need) = (refusal(&first.ran.report)?, whole.need()?);
    let is_settled = finding.fix.enough == Some(true) || first.fills(capacity).is_some();
    if is_settled
        || first.value.is_some()
        || need.bytes > need.seen_bytes
        || need.reserved.is_none()
    {
        return None;
    }
    let lent = (need.overhead + need.tensor_bytes).saturating_sub(capacity + SHORT_BY);
    Some(Rehearsal {
        lent: lent >> 20 << 20,
        peaks: whole.ran.peaks.clone(),
        gaps: need.gaps,
        batch: finding.batch,
    })
}

/// Gives a report's refusal the remedies, and the step's need, from that run.
pub fn adopt(report: &mut Report, rehearsed: &Report) -> Option<()> {
    // The peak may be a workspace that the job can do without, so that its refusal is only a note.
    let mut refusals = rehearsed
        .findings
        .iter()
        .filter(|it| it.id == FindingId::OutOfMemory);
    let theirs = refusals
        .next()
        .filter(|it| it.remedies.iter().any(|it| it.enough == Some(true)))?;
    let own = refusal(report)?;
    let place = report
        .findings
        .iter()
        .position(|it| std::ptr::eq(it, own))?;
    let need = theirs.details.iter().find(|it| it.label == Label::Need);
    let renew = |details: &mut Vec<Detail>| {
        details.retain(|it| it.label != Label::Need);
        details.extend(need.cloned());
    };
    let group = report
        .groups
        .iter_mut()
        .find(|it| it.findings.contains(&place))?;
    renew(&mut group.details);
    for &place in &group.findings {
        let finding = &mut report.findings[place];
        (finding.fix, finding.remedies) = (theirs.fix.clone(), theirs.remedies.clone());
        renew(&mut finding.details);
    }
    Some(())
}
