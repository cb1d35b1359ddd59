//! The checks on seeded input. Tests are built with overflow checks, so an overflow fails them.

use std::collections::BTreeSet;
use std::panic::{RefUnwindSafe, catch_unwind};

use fuzz_checks::analysis::{LINES, check_records};
use fuzz_checks::{SEED, analysis, line_tables, reader};
use serde_json::{Value, json};

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    fn bytes(&mut self, most: usize) -> Vec<u8> {
        (0..self.below(most))
            .map(|_| self.below(256) as u8)
            .collect()
    }
}

fn run(cases: u64, check: impl Fn(&[u8]) + RefUnwindSafe, make: impl Fn(&mut Random) -> Vec<u8>) {
    let mut random = Random(1);
    let inputs = (0..cases).map(|_| make(&mut random));
    let failed = inputs.filter(|input| catch_unwind(|| check(input)).is_err());
    let failed: Vec<_> = failed
        .map(|input| input.escape_ascii().to_string())
        .collect();
    assert!(failed.is_empty(), "on these inputs:\n{}", failed.join("\n"));
}

#[test]
fn the_reader_takes_any_bytes() {
    const PIECES: &[&[u8]] = &[
        b"\0",
        b"\0\0\0\0",
        b"\n",
        b"\r\n",
        b"\xef\xbb\xbf",
        b"\xff",
        b"\xc3",
        b"\"",
        b"\\",
        b"\\ud800",
        b"{\"ev\":\"",
        b"}",
        b"[",
        b"null",
        b"-",
        b"1e999",
        b"99999999999999999999",
        b" ",
        b"",
    ];
    let lines: Vec<&str> = SEED.split_inclusive('\n').collect();
    run(2000, reader::check, |random| {
        let mut text: Vec<u8> = (0..3)
            .flat_map(|_| lines[random.below(lines.len())].bytes())
            .collect();
        for _ in 0..=random.below(4) {
            let start = random.below(text.len() + 1);
            let end = text
                .len()
                .min(start + [0, 1, random.below(200)][random.below(3)]);
            text.splice(
                start..end,
                PIECES[random.below(PIECES.len())].iter().copied(),
            );
        }
        text
    });
}

#[test]
fn the_line_table_decoder_takes_any_bytes() {
    run(2000, line_tables::check, |random| random.bytes(60));
}

#[test]
fn the_seed_reaches_most_findings() {
    let report = check_records(LINES.iter().map(|line| line.record()), 0).unwrap();
    let ids: BTreeSet<_> = report.findings.iter().map(|finding| finding.id).collect();
    assert!(ids.len() >= 8, "{ids:?}");
}

#[test]
fn the_analysis_takes_any_records() {
    run(150, analysis::check, |random| random.bytes(256));
}

/// Sets every field of one name, in every kind of line, to the first of `values` that it can have.
fn each_field_at(values: &[Value]) {
    let name = |pointer: &str| {
        let mut parts = pointer.rsplit('/');
        parts
            .find(|part| part.parse::<u32>().is_err())
            .unwrap()
            .to_owned()
    };
    let names: BTreeSet<_> = LINES
        .iter()
        .flat_map(|line| &line.pointers)
        .map(|at| name(at))
        .collect();
    let mut failed = Vec::new();
    for wanted in names {
        let edit = |line: &analysis::Line| {
            let is_leaf = |at: &&String| !line.value.pointer(at).unwrap().is_array();
            let pointers = line
                .pointers
                .iter()
                .filter(|at| name(at) == wanted)
                .filter(is_leaf);
            let pointers: Vec<_> = pointers.map(String::as_str).collect();
            let changed = values
                .iter()
                .filter(|_| !pointers.is_empty())
                .find_map(|value| {
                    line.with(
                        &pointers
                            .iter()
                            .map(|&at| (at, value.clone()))
                            .collect::<Vec<_>>(),
                    )
                });
            changed.unwrap_or_else(|| line.record())
        };
        if catch_unwind(|| check_records(LINES.iter().map(edit), 0)).is_err() {
            failed.push(wanted);
        }
    }
    assert_eq!(failed, [""; 0]);
}

#[test]
fn every_number_and_id_at_its_largest() {
    each_field_at(&[
        json!(u64::MAX),
        json!(u32::MAX),
        json!(i32::MIN),
        json!(u32::MAX.to_string()),
    ]);
}

#[test]
fn every_number_at_zero_and_every_text_empty() {
    each_field_at(&[json!(0), json!("")]);
}

/// A process that still runs has no latest moment, and adding to that overflowed.
#[test]
fn a_killed_child_of_a_process_that_still_runs_after_a_peer_has_failed() {
    let is_header = |line: &&analysis::Line| line.value["ev"] == "process";
    let child = LINES
        .iter()
        .filter(is_header)
        .find(|line| !line.value["forked_from"].is_null());
    let (child, mut in_child) = (child.unwrap(), false);
    let others = LINES.iter().filter(|line| {
        in_child = if is_header(line) {
            std::ptr::eq(*line, child)
        } else {
            in_child
        };
        !in_child
    });
    let alive = 1;
    let report = check_records(others.map(|line| line.record()), alive).unwrap();
    assert!(
        report
            .findings
            .iter()
            .any(|finding| finding.id.as_str() == "killed")
    );
}
