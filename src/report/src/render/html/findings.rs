//! A finding's card: its words, its remedies, and where on the page it leads.

use gpuwatch_analysis::words::distinct;
use gpuwatch_analysis::{Finding, FindingGroup, FindingId, Report, Standing};
use serde_json::{Value, json};

use super::ledger::ledger;
use super::nodes::Node;
use super::parts::site;
use super::stacks::Stacks;
use crate::render::summary;

/// The GPU that it hits, or else that of its first process.
fn gpu(report: &Report, finding: &Finding) -> Option<usize> {
    finding.gpu_index.or_else(|| {
        let used = &report.processes[*finding.processes.first()?].gpus;
        let home = used.iter().find(|used| used.standing == Standing::Home);
        Some(home.or(used.first())?.gpu)
    })
}

pub fn finding(
    report: &Report,
    group: &FindingGroup,
    nodes: &[Node],
    stacks: &mut Stacks,
) -> Value {
    let lead = report.lead(group);
    let remedies = summary::remedies(lead).map(|(label, remedy)| {
        json!({
            "label": label, "text": remedy.text, "code": remedy.code,
            "saving": remedy.saving(), "basis": remedy.basis, "enough": remedy.enough,
        })
    });
    let details = group.details.iter().map(|detail| {
        json!({"label": detail.label, "text": detail.text, "site": site(detail.site.as_ref())})
    });
    let places = match lead.id {
        FindingId::MissingRanks => {
            Vec::from_iter((0..nodes.len()).filter(|&node| !nodes[node].missing.is_empty()))
        }
        _ => {
            let processes = group
                .findings
                .iter()
                .flat_map(|&each| &report.findings[each].processes);
            distinct(processes.map(|&process| report.processes[process].node))
        }
    };
    json!({
        "severity": lead.severity, "id": lead.id, "cause": lead.cause, "summary": group.summary,
        "site": site(lead.site.as_ref()),
        "details": details.collect::<Vec<_>>(),
        "remedies": remedies.collect::<Vec<_>>(),
        "gpu": gpu(report, lead), "nodes": places, "at": lead.at_us,
        "goes_on": lead.id == FindingId::MemoryGrowth,
        "at_peak": lead.id == FindingId::GpuImbalance,
        "stack": stacks.add(lead.evidence.stack.as_ref()),
        "culprit_stack": stacks.add(lead.evidence.culprit_stack.as_ref()),
        "ledger": lead.evidence.ledger.as_ref().map(|found| ledger(report, lead, found, stacks)),
    })
}
