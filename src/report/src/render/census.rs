//! A census as tables, in no medium yet.

use gpuwatch_analysis::words::{bytes, count, duration};
use gpuwatch_analysis::{Census, ModuleUse, NamedHolder, Report};
use gpuwatch_trace::{Through, Trigger};

use super::summary::site_name;
use super::table::{Column, Table, figures, text};

/// Each is shown if it has a hundredth of the bytes.
const MOST_ROWS: usize = 8;

pub struct CensusTables {
    pub title: String,
    /// The roles, in a sentence.
    pub roles: String,
    pub tables: [Table; 2],
}

/// That of a simulated job's peak, or else the largest, unless a finding's ledger has one.
pub fn standalone(report: &Report) -> Option<&Census> {
    if let Some(fit) = &report.fit {
        return fit.census.as_ref();
    }
    let mut ledgers = report
        .findings
        .iter()
        .filter_map(|finding| finding.evidence.ledger.as_ref());
    let is_shown = ledgers.any(|ledger| ledger.census.is_some());
    report
        .censuses
        .iter()
        .filter(|_| !is_shown)
        .max_by_key(|census| census.tensor_bytes)
}

fn holder_row(holder: &NamedHolder) -> Vec<String> {
    let roles = holder.roles.largest();
    let main = roles.iter().filter(|role| role.1 >= holder.bytes / 10);
    let what = Vec::from_iter(main.map(|role| role.0)).join(", ");
    let through = match holder.through {
        Through::Graph => "graph",
        Through::Exception => "exception",
        Through::Cycle => "cycle",
        Through::Reference | Through::Other => "",
    };
    let remarks = [through, if holder.stale { "stale" } else { "" }];
    let remarks = Vec::from_iter(remarks.into_iter().filter(|word| !word.is_empty()));
    vec![
        holder.name.clone(),
        what,
        bytes(holder.bytes),
        remarks.join(", "),
        match &holder.function {
            Some(function) => format!("in {function}()"),
            None => site_name(holder.site.as_ref()),
        },
    ]
}

fn module_row(module: &ModuleUse) -> Vec<String> {
    let size = |size| {
        if size == 0 {
            String::new()
        } else {
            bytes(size)
        }
    };
    let remarks = [
        module.frozen.then(|| "frozen".to_owned()),
        module.sharded.then(|| "sharded".to_owned()),
        module.copy_of.as_ref().map(|model| format!("like {model}")),
    ];
    let remarks = Vec::from_iter(remarks.into_iter().flatten()).join(", ");
    vec![
        module.name.clone(),
        size(module.weights),
        size(module.activations),
        remarks,
    ]
}

impl CensusTables {
    pub fn new(census: &Census) -> Self {
        let least = census.tensor_bytes / 100;
        let shown = census
            .holders
            .iter()
            .take(MOST_ROWS)
            .take_while(|holder| holder.bytes >= least);
        let mut holders = Vec::from_iter(shown.map(holder_row));
        let rest = &census.holders[holders.len()..];
        let mut add = |name: String, size: u64| {
            let cells = [
                name,
                String::new(),
                bytes(size),
                String::new(),
                String::new(),
            ];
            holders.extend((size > 0).then(|| cells.into()));
        };
        add(
            format!("({})", count(rest.len(), "more holder")),
            rest.iter().map(|holder| holder.bytes).sum(),
        );
        add(
            "(no holder found)".into(),
            census.tensor_bytes - census.named_bytes,
        );
        let modules = census.modules.iter().take(MOST_ROWS);
        let modules = modules.filter(|module| module.weights + module.activations >= least);
        let when = match census.trigger {
            Trigger::Refusal => "at the refusal".to_owned(),
            Trigger::Peak => format!("at a peak after {}", duration(census.at_us)),
            _ => format!("after {}", duration(census.at_us)),
        };
        let partial = if census.complete {
            ""
        } else {
            "; a partial census"
        };
        let roles = census.roles.largest().into_iter();
        let roles = Vec::from_iter(roles.map(|(role, size)| format!("{role} {}", bytes(size))));
        // Nothing tells what the arrays of JAX or CuPy are for.
        let (things, roles) = match census.arrays {
            Some(_) => {
                holders.iter_mut().for_each(|cells| cells[1].clear());
                (
                    "arrays",
                    Vec::from_iter(
                        census
                            .groups
                            .iter()
                            .take(3)
                            .map(|it| format!("{it} ({})", bytes(it.bytes))),
                    ),
                )
            }
            None => ("tensors", roles),
        };
        let (label, size) = (&census.label, bytes(census.tensor_bytes));
        Self {
            title: format!("What keeps the {things} of {label}, {when} ({size}{partial})"),
            roles: roles.join(", "),
            tables: [
                Table {
                    columns: vec![
                        text("Holder"),
                        text("Role"),
                        figures("Size"),
                        Column::left("Through", 2),
                        Column::left("Stored at", 1),
                    ],
                    rows: holders,
                },
                Table {
                    columns: vec![
                        text("Module"),
                        figures("Weights"),
                        figures("Activations (inferred)"),
                        Column::left("", 1),
                    ],
                    rows: modules.map(module_row).collect(),
                },
            ],
        }
    }
}
