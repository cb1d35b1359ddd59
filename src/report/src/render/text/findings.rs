//! Findings, in the manner of a compiler's diagnostics.

use gpuwatch_analysis::words::{bytes, count, numbered};
use gpuwatch_analysis::{
    Basis, Finding, FindingGroup, Label, Ledger, LedgerRow, Report, RowKind, Severity,
};

use super::page::{Page, bar};
use crate::render::summary;
use crate::render::table::Column;
use crate::terminal::Color;

/// So many are said in full, and so many more in a line each.
const IN_FULL: usize = 6;
const IN_BRIEF: usize = 10;
const MOST_LEDGERS: usize = 2;
/// A ledger names this many other owners; the smaller ones share a row.
const MOST_OWNERS: usize = 6;

fn color(severity: Severity) -> Color {
    match severity {
        Severity::Error => Color::Error,
        Severity::Warning => Color::Warning,
        Severity::Note => Color::Note,
    }
}

pub fn headline(page: &mut Page, lead: &Finding, group: &FindingGroup) {
    let tag = format!("{}[{}]: ", lead.severity, lead.id);
    page.verdict(&tag, color(lead.severity), &group.summary);
}

pub fn write(page: &mut Page, report: &Report) {
    let mut ledgers = Vec::new();
    let told = report.told();
    for group in told.iter().take(IN_FULL) {
        let lead = report.lead(group);
        page.gap();
        headline(page, lead, group);
        if let Some(site) = &lead.site {
            page.site(2, site);
        }
        // The cause's name is what `--allow` takes.
        let mut cause = lead.cause.map(|cause| format!(" [{cause}]"));
        for detail in &group.details {
            let cause = cause.take_if(|_| detail.label == Label::Why);
            let text = detail.text.clone() + &cause.unwrap_or_default();
            page.remark(detail.label.as_str(), &text);
            if let Some(site) = &detail.site {
                page.site(8, site);
            }
        }
        for (label, remedy) in summary::remedies(lead) {
            page.remark(label, &remedy.sentence());
            page.code(8, remedy.code.as_deref().unwrap_or(""));
        }
        let fresh = lead.severity > Severity::Note
            && ledgers.len() < MOST_LEDGERS
            && !ledgers.contains(&(lead.gpu_index, lead.cause));
        if let Some(rows) = lead.evidence.ledger.as_ref().filter(|_| fresh) {
            ledgers.push((lead.gpu_index, lead.cause));
            ledger(page, report, lead, rows);
        }
    }
    page.gap();
    let rest = told.get(IN_FULL..).unwrap_or_default();
    rest.iter()
        .take(IN_BRIEF)
        .for_each(|group| headline(page, report.lead(group), group));
    if !rest.is_empty() {
        let more = rest.len().checked_sub(IN_BRIEF).filter(|&more| more > 0);
        let more = more.map_or(String::new(), |more| {
            format!("and {}; ", count(more, "more finding"))
        });
        page.say(
            &format!("{more}--format json or html has every finding in full"),
            Color::Faint,
        );
    }
}

/// Joins the rows of ranks that hold memory for one reason, and the smallest lines and owners.
fn condense(rows: &[LedgerRow], whole: u64) -> Vec<LedgerRow> {
    let join = |rows: &[&LedgerRow], owner: String| LedgerRow {
        owner,
        bytes: rows.iter().map(|row| row.bytes).sum(),
        basis: rows
            .iter()
            .map(|row| row.basis)
            .max()
            .unwrap_or(Basis::Measured),
        ..rows[0].clone()
    };
    let mut all = Vec::new();
    for run in rows.chunk_by(|a, b| a.kind == b.kind) {
        if matches!(run[0].kind, RowKind::Tensors | RowKind::Allocations) {
            let large = run
                .iter()
                .take_while(|row| row.stack.is_some() && row.bytes >= whole / 100)
                .count()
                .max(1);
            let (lines, rest) = run.split_at(if large + 1 == run.len() {
                run.len()
            } else {
                large
            });
            all.extend_from_slice(lines);
            all.extend(rest.first().map(|first| LedgerRow {
                what: format!("other {}", run[0].what).into(),
                site: None,
                stack: None,
                ..join(&Vec::from_iter(rest), first.owner.clone())
            }));
            continue;
        }
        if !matches!(run[0].kind, RowKind::JobProcess | RowKind::OutsideProcess) {
            all.extend_from_slice(run);
            continue;
        }
        let mut groups: Vec<Vec<&LedgerRow>> = Vec::new();
        for row in run {
            let alike = |other: &LedgerRow| {
                row.rank.is_some()
                    && other.rank.is_some()
                    && (&row.what, &row.site) == (&other.what, &other.site)
            };
            match groups.iter_mut().find(|group| alike(group[0])) {
                Some(group) => group.push(row),
                None => groups.push(vec![row]),
            }
        }
        let named = |group: &Vec<&LedgerRow>| match group.as_slice() {
            [only] => (*only).clone(),
            _ => join(
                group,
                numbered("rank", group.iter().filter_map(|row| row.rank)),
            ),
        };
        let mut owners: Vec<LedgerRow> = groups.iter().map(named).collect();
        owners.sort_by_key(|row| std::cmp::Reverse(row.bytes));
        if owners.len() > MOST_OWNERS + 1 {
            let small = owners.split_off(MOST_OWNERS);
            let rest = join(&Vec::from_iter(&small), format!("{} more", small.len()));
            owners.push(LedgerRow {
                what: "".into(),
                site: None,
                ..rest
            });
        }
        all.extend(owners);
    }
    all
}

fn ledger(page: &mut Page, report: &Report, finding: &Finding, ledger: &Ledger) {
    page.heading(&summary::ledger_title(report, finding));
    let whole = ledger
        .total_bytes
        .unwrap_or_else(|| ledger.rows.iter().map(|row| row.bytes).sum());
    let rows = condense(&ledger.rows, whole);
    let cells = |row: &LedgerRow| {
        let about = if row.basis == Basis::Measured {
            ""
        } else {
            "~"
        };
        let (owner, what) = match row.kind {
            RowKind::Free | RowKind::Reserved | RowKind::Unexplained => (
                row.what.name.clone(),
                row.what.reason.clone().unwrap_or_default(),
            ),
            RowKind::OutsideProcess if row.what.name.is_empty() => {
                (row.owner.clone(), "outside".into())
            }
            RowKind::OutsideProcess => (row.owner.clone(), format!("outside: {}", row.what)),
            _ => (row.owner.clone(), row.what.to_string()),
        };
        let site = summary::origin(row.site.as_ref(), row.stack.as_deref());
        (
            vec![
                owner,
                what,
                format!("{about}{}", bytes(row.bytes)),
                bar(row.bytes, whole, 20),
                site,
            ],
            Color::Plain,
        )
    };
    let columns = [
        Column::left("", 0),
        Column::left("", 0),
        Column::right("", 0),
        Column::left("", 2),
        Column::left("", 1),
    ];
    page.table(&columns, &rows.iter().map(cells).collect::<Vec<_>>());
    // `fit` has a better one, from the peak of the whole job.
    if report.fit.as_ref().is_none_or(|fit| fit.census.is_none()) {
        ledger.census.iter().for_each(|census| page.census(census));
    }
}
