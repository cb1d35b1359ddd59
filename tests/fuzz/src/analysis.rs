//! The whole analysis and every renderer, on traces that are well formed and make no sense.

use std::sync::LazyLock;

use gpuwatch_analysis::{
    Input, Observed, Report, Shared, SourceLine, Surroundings, Trace, analyse, compare, list_runs,
};
use gpuwatch_report::render::{self, Format};
use gpuwatch_report::terminal::Style;
use gpuwatch_trace::{Reader, Record};
use serde_json::{Value, json};

use crate::SEED;
use crate::heap::in_little_memory;

/// A line of the seed, and a JSON pointer to each value in it.
pub struct Line {
    pub value: Value,
    pub pointers: Vec<String>,
    record: Record,
}

pub static LINES: LazyLock<Vec<Line>> = LazyLock::new(|| {
    let line = |text: &str| {
        let (value, mut pointers) = (serde_json::from_str(text).unwrap(), Vec::new());
        add_pointers(&value, String::new(), &mut pointers);
        pointers.retain(|pointer| !["", "/ev"].contains(&pointer.as_str()));
        let record = record_of(&value).expect("the seed is a good trace");
        Line {
            value,
            pointers,
            record,
        }
    };
    SEED.lines().map(line).collect()
});

fn add_pointers(value: &Value, at: String, all: &mut Vec<String>) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        add_pointers(inner, format!("{at}/{key}"), all);
    }
    for (index, inner) in value.as_array().into_iter().flatten().enumerate() {
        add_pointers(inner, format!("{at}/{index}"), all);
    }
    all.push(at);
}

fn record_of(value: &Value) -> Option<Record> {
    let text = value.to_string();
    Reader::new(text.as_bytes()).next()?.ok()?.content.ok()
}

impl Line {
    /// Its record with some values replaced; `None` if the reader would not take that.
    pub fn with(&self, changes: &[(&str, Value)]) -> Option<Record> {
        let mut value = self.value.clone();
        for (pointer, new) in changes {
            *value.pointer_mut(pointer)? = new.clone();
        }
        record_of(&value)
    }

    pub fn record(&self) -> Record {
        self.record.clone()
    }
}

/// A value of the same type as `old`, mostly.
fn odd_value(old: &Value, choice: u8) -> Value {
    const NUMBERS: &[u64] = &[
        0,
        1,
        2,
        3,
        9,
        65_536,
        (1 << 31) - 1,
        (1 << 32) - 1,
        1 << 46,
        1 << 63,
        !0,
    ];
    const TEXTS: &[&str] = &[
        "",
        "0",
        "1",
        "-1",
        "4294967295",
        "18446744073709551615",
        "1,0,1,,",
        "GPU-",
        "MIG-é",
        "é\u{1b}[2J\n漢",
        "/",
        "<",
        "tensor",
        "pinned",
        "pool",
        "imported",
        "managed",
        "close",
        "fail",
        "stopped",
        "exec",
        "pt_autograd_0",
        "pt_data_worker",
        "/site-packages/torch/serialization.py",
        "load",
        "_ZN9999é",
    ];
    let (sort, which) = (choice % 8, usize::from(choice / 8));
    match old {
        _ if sort == 0 => Value::Null,
        Value::Bool(old) => json!(!old),
        Value::String(_) => json!(TEXTS[which % TEXTS.len()]),
        Value::Array(items) => items.iter().cycle().take(which).cloned().collect(),
        Value::Number(old) if sort < 3 => json!(old.as_u64().unwrap_or(0) << (which % 24) >> 8),
        _ => json!(NUMBERS[which % NUMBERS.len()]),
    }
}

/// Each four bytes are one edit of the seed.
pub fn check(edits: &[u8]) {
    let mut records: Vec<_> = LINES.iter().map(|line| Some(line.record())).collect();
    let mut changes = vec![Vec::new(); LINES.len()];
    for edit in edits.chunks_exact(4).take(64) {
        let (index, other) = (usize::from(edit[1]) % LINES.len(), usize::from(edit[2]));
        let line = &LINES[index];
        match edit[0] % 16 {
            0 => records[index] = None,
            1 => records.swap(index, other % LINES.len()),
            2 => records[index] = records[other % LINES.len()].clone(),
            3 => records[index..]
                .iter_mut()
                .take(other % 32)
                .for_each(|record| *record = None),
            _ => {
                let pointer = line.pointers[other % line.pointers.len()].as_str();
                let new = odd_value(line.value.pointer(pointer).unwrap(), edit[3]);
                changes[index].push((pointer, new));
                match line.with(&changes[index]) {
                    Some(record) => records[index] = Some(record),
                    None => drop(changes[index].pop()),
                }
            }
        }
    }
    check_records(
        records.into_iter().flatten(),
        edits.last().copied().unwrap_or(0),
    );
}

struct Machine {
    redacts: bool,
}

impl Surroundings for Machine {
    fn now_unix_us(&self) -> u64 {
        1_800_000_000_000_000
    }

    fn source(&self, _: Option<&str>, _: &str, _: u32) -> Option<SourceLine> {
        let (text, modified_unix_us) = ("é = torch.load((\"é".into(), None);
        Some(SourceLine {
            text,
            modified_unix_us,
        })
    }

    fn redacts(&self) -> bool {
        self.redacts
    }
}

/// Analyses and renders a file's records. `setting` chooses what the reading machine sees.
pub fn check_records(records: impl Iterator<Item = Record>, setting: u8) -> Option<Report> {
    in_little_memory(|| {
        let (shared, mut traces) = (Shared::new(3), Vec::<Trace>::new());
        for record in records {
            match (record, traces.last_mut()) {
                (Record::Process(header), _) => traces.push(Trace::new(*header, &shared)),
                (record, Some(trace)) => trace.push(record),
                (_, None) => {}
            }
        }
        let observed = Observed {
            alive: [Some(false), Some(true), None][usize::from(setting % 3)],
            ..Observed::default()
        };
        let inputs: Vec<_> = traces
            .iter()
            .map(|trace| Input { trace, observed })
            .collect();
        let machine = Machine {
            redacts: setting & 4 != 0,
        };
        assert_eq!(list_runs(&inputs, &machine).is_empty(), inputs.is_empty());
        let report = analyse(&inputs, None, &machine);
        assert_eq!(report.is_err(), inputs.is_empty());
        let report = report.ok()?;
        compare(&report, &report);
        let style = Style {
            colour: false,
            width: Some(usize::from(setting) + 20),
        };
        for format in [
            Format::Text,
            Format::Json,
            Format::Markdown,
            Format::Html,
            Format::Perfetto,
        ] {
            let mut out = Vec::new();
            render::write(format, &report, &style, &mut out).expect("memory takes any write");
            assert!(!out.contains(&0x1b), "{format:?} passes an escape on");
        }
        Some(report)
    })
}
