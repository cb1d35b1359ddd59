//! Refusals, their ledgers, growth and imbalance.

use gpuwatch_analysis::{Report, RowKind, Severity};

use crate::kit::*;

const CONTEXT: u64 = 400 * MIB;

fn sum(report: &Report, kind: RowKind) -> u64 {
    let rows = &report.findings[0]
        .evidence
        .ledger
        .as_ref()
        .expect("a refusal has a ledger")
        .rows;
    assert_eq!(rows.iter().map(|row| row.bytes).sum::<u64>(), GPU_BYTES);
    rows.iter()
        .filter(|row| row.kind == kind)
        .map(|row| row.bytes)
        .sum()
}

/// Steps that each keep `kept(step)` bytes, beside a buffer that comes and goes.
fn steps(mut program: Program, count: u64, kept: impl Fn(u64) -> u64) -> Program {
    for step in 0..count {
        program = program.alloc(0, 50 * MIB, "train.py:20:step");
        if kept(step) > 0 {
            program = program.alloc(0, kept(step), "train.py:21:step");
        }
        program = program
            .launch(0, 10)
            .free(0, 50 * MIB, "train.py:20:step")
            .wait(SECOND / 10);
    }
    program
}

#[test]
fn ranks_are_not_outsiders_whichever_namespace_nvml_counts_in() {
    for shift in [0, 70_000] {
        let stray =
            Program::rank(1, 2)
                .open(0, "train.py:5:main")
                .alloc(0, 6 * GIB, "train.py:5:main");
        let listed = [
            (101 + shift, 6 * GIB + CONTEXT),
            (100 + shift, 8 * GIB + CONTEXT),
            (9, 500 * MIB),
        ];
        let free = GPU_BYTES - listed.iter().map(|entry| entry.1).sum::<u64>();
        let victim = Program::rank(0, 2)
            .work(0)
            .alloc(0, 7 * GIB, "train.py:12:main");
        let report = report([
            victim.refuse(0, 2 * GIB, free, Some(&listed)).exit(1),
            stray.work(1).wait(SECOND),
        ]);
        assert_eq!(
            problems(&report),
            ["out-of-memory:other-ranks", "stray-context:default-device"]
        );
        assert_eq!(sum(&report, RowKind::JobProcess), 6 * GIB + CONTEXT);
        assert_eq!(sum(&report, RowKind::OutsideProcess), 500 * MIB);
        assert_eq!(
            (
                sum(&report, RowKind::Context),
                sum(&report, RowKind::Unexplained)
            ),
            (CONTEXT, 0)
        );
        assert_eq!(
            (
                line(&report.findings[0].site),
                line(&report.findings[0].culprit_site)
            ),
            (Some(90), Some(5))
        );
    }
}

#[test]
fn the_ledger_chooses_the_cause() {
    let own = (7, GIB + CONTEXT);
    let spare = GPU_BYTES - own.1;
    for (request, free, listed, cause) in [
        (17 * GIB, spare, Some(&[own][..]), "too-large"),
        (2 * GIB, spare, Some(&[own][..]), "memory-cap"),
        (
            2 * GIB,
            GIB,
            Some(&[own, (9, spare - GIB)][..]),
            "outside-process",
        ),
        (2 * GIB, GIB, None, "unknown"),
        (15 * GIB, spare, Some(&[own][..]), "working-set"),
        (15 * GIB, spare, None, "working-set"),
    ] {
        let report = report([Program::new(7)
            .work(0)
            .refuse(0, request, free, listed)
            .exit(1)]);
        assert_eq!(problems(&report), [format!("out-of-memory:{cause}")]);
        assert_eq!(
            (report.findings[0].bytes, sum(&report, RowKind::Free)),
            (Some(request), free)
        );
    }
}

#[test]
fn a_refusal_that_the_job_got_past_is_a_note() {
    let report = assert_quiet([Program::new(7)
        .work(0)
        .refuse(0, 17 * GIB, GIB, None)
        .launch(0, 5)
        .exit(0)]);
    assert_eq!(report.worst(), Some(Severity::Note));
}

#[test]
fn a_leak_has_its_line_its_rate_and_its_end() {
    let report = report([steps(Program::new(7).work(0), 3000, |_| MIB).exit(0)]);
    assert_eq!(problems(&report), ["memory-growth"]);
    let (finding, facts) = (&report.findings[0], &report.findings[0].evidence.facts);
    assert_eq!(
        (line(&finding.site), finding.bytes),
        (Some(21), Some(3000 * MIB))
    );
    assert_eq!(facts["bytes_per_step"], MIB);
    assert!(
        facts["bytes_per_minute"]
            .as_u64()
            .unwrap()
            .abs_diff(600 * MIB)
            < 5 * MIB
    );
    assert_eq!(facts["steps_until_full"], 16 * 1024 - 1024 - 3000 - 50);
}

#[test]
fn a_leak_is_found_if_it_starts_late_or_is_uneven() {
    let shapes: [&dyn Fn(u64) -> u64; 3] = [
        &|step| if step >= 150 { 4 * MIB } else { 0 },
        &|step| if step % 10 == 0 { 8 * MIB } else { 0 },
        &|step| (1 + step * 7 % 5) * MIB,
    ];
    for kept in shapes {
        assert_eq!(
            problems(&report([steps(Program::new(7).work(0), 200, kept).exit(0)])),
            ["memory-growth"]
        );
    }
}

#[test]
fn what_levels_off_is_not_growth() {
    let shapes: [&dyn Fn(u64) -> u64; 3] = [
        &|step| if step < 60 { 8 * MIB } else { 0 },
        &|step| 256 * MIB / (step + 1),
        &|step| if step % 40 == 0 { GIB } else { 0 },
    ];
    for kept in shapes {
        assert_quiet([steps(Program::new(7).work(0), 100, kept).exit(0)]);
    }
    let burst = (0..200).fold(Program::new(7).open(0, "a.py:1:f"), |program, _| {
        program.alloc(0, 32 * MIB, "a.py:2:f")
    });
    assert_quiet([burst.clone().exit(0)]);
    assert_quiet([burst.launch(0, 1000).exit(0)]);
}

#[test]
fn a_leak_beside_a_small_outsider_is_still_growth() {
    let listed = [(7, 14 * GIB + CONTEXT), (9, GIB + 600 * MIB)];
    let report = report([steps(Program::new(7).work(0), 104, |_| 128 * MIB)
        .refuse(0, 128 * MIB, 24 * MIB, Some(&listed))
        .exit(1)]);
    assert_eq!(problems(&report), ["out-of-memory:growth", "memory-growth"]);
    assert_eq!(
        report.findings[0].evidence.facts["contributing"][0]["cause"],
        "outside-process"
    );
}

#[test]
fn imbalance_names_the_line_that_differs() {
    let report = report([(0..4)
        .fold(Program::new(7), Program::work)
        .alloc(0, 6 * GIB, "train.py:30:gather")
        .exit(0)]);
    assert_eq!(problems(&report), ["gpu-imbalance"]);
    assert_eq!(
        (line(&report.findings[0].site), report.findings[0].bytes),
        (Some(30), Some(6 * GIB))
    );
}

#[test]
fn a_gpus_peak_counts_only_what_was_held_at_once() {
    let rank = |rank, start| {
        let waited = Program::rank(rank, 2).work(0).wait(start);
        waited
            .alloc(0, 4 * GIB, "a.py:1:f")
            .wait(SECOND)
            .free(0, 4 * GIB, "a.py:1:f")
            .wait(9 * SECOND)
            .exit(0)
    };
    assert_eq!(
        report([rank(0, 0), rank(1, 5 * SECOND)]).gpus[0].peak_bytes,
        6 * GIB
    );
    assert_eq!(
        report([rank(0, 0), rank(1, SECOND / 2)]).gpus[0].peak_bytes,
        10 * GIB
    );
}

#[test]
fn imbalance_is_found_where_the_driver_gives_no_size() {
    let mut program = (0..4).fold(Program::new(7), Program::work);
    for record in &mut program.records {
        if let gpuwatch_trace::Record::Gpu(gpu) = record {
            gpu.total_bytes = None;
        }
    }
    let program = program.alloc(0, 6 * GIB, "train.py:30:gather").exit(0);
    assert_eq!(problems(&report([program])), ["gpu-imbalance"]);
}

#[test]
fn ranks_that_leak_onto_one_gpu_fill_it_together() {
    let rank = |rank| steps(Program::rank(rank, 2).work(0), 100, |_| 8 * MIB).exit(0);
    let report = report([rank(0), rank(1)]);
    let mut findings = report.findings.iter();
    let left = findings.find_map(|finding| finding.evidence.facts.get("steps_until_full"));
    let expected = (16 * 1024 - 2 * (1024 + 800 + 50)) / 16;
    assert!(left.unwrap().as_u64().unwrap().abs_diff(expected) <= 4);
}
