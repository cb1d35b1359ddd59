//! Who held a GPU at a refusal: as rows, and as parts of a flame graph.

use gpuwatch_analysis::words::bytes;
use gpuwatch_analysis::{Finding, FindingId, Holder, Ledger, LedgerRow, Report, RowKind};
use serde_json::{Value, json};

use super::census::census;
use super::stacks::Stacks;
use crate::render::summary;

fn origin(row: &LedgerRow) -> String {
    summary::origin(row.site.as_ref(), row.stack.as_deref())
}

pub fn ledger(report: &Report, finding: &Finding, ledger: &Ledger, stacks: &mut Stacks) -> Value {
    let rows = ledger.rows.iter().map(|row| {
        let context = row
            .context_bytes
            .map(|context| format!(" (about {} of it context)", bytes(context)));
        json!({
            "kind": row.kind,
            "owner": row.owner,
            "what": row.what.to_string() + &context.unwrap_or_default(),
            "bytes": row.bytes,
            "basis": row.basis,
            "site": origin(row),
            "process": row.process,
        })
    });
    json!({
        "title": summary::ledger_title(report, finding), "total": ledger.total_bytes,
        "request": finding.bytes.filter(|_| finding.id == FindingId::OutOfMemory),
        "refused": finding.request, "dominant": finding.dominant,
        "rows": rows.collect::<Vec<_>>(), "parts": parts(ledger, stacks),
        "census": ledger.census.as_ref().map(|found| census(report, found)),
    })
}

/// The refused process's stacks take the place of the rows that sum them up.
fn parts(ledger: &Ledger, stacks: &mut Stacks) -> Vec<Value> {
    let by_stack = |kind| {
        matches!(
            kind,
            RowKind::Tensors | RowKind::Allocations | RowKind::Library
        )
    };
    let part = |row: &LedgerRow, what: Option<&str>, bytes: u64, stack: Option<usize>| json!({"owner": row.owner, "what": what, "process": row.process, "bytes": bytes, "stack": stack});
    let mut parts = Vec::new();
    if let Some(own) = ledger.rows.iter().find(|row| by_stack(row.kind)) {
        for Holder { bytes, stack, .. } in &ledger.holders {
            let what = stack.is_none().then_some("other sites");
            parts.push(part(own, what, *bytes, stacks.add(stack.as_ref())));
        }
    }
    for row in ledger
        .rows
        .iter()
        .filter(|row| !by_stack(row.kind) && row.kind != RowKind::Free)
    {
        if row.stack.is_none() {
            parts.push(part(row, Some(&row.what.to_string()), row.bytes, None));
            continue;
        }
        // Of another process only the largest line is known, and not what that line held.
        let context = row.context_bytes.unwrap_or(0).min(row.bytes);
        let allocations = format!("allocations (largest line: {})", origin(row));
        parts.push(part(row, Some("context (estimated)"), context, None));
        parts.push(part(row, Some(&allocations), row.bytes - context, None));
    }
    parts
}
