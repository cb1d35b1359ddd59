//! `host-growth`, on the shapes that a process's own memory takes.

use gpuwatch_analysis::Report;
use gpuwatch_trace::{Host, Record, Resident, Sample, Steps};

use crate::kit::*;

/// A loop of one step a second, in a cgroup of 64 GiB with 4 GiB in use at the start.
fn train(program: Program, gpu: u32, steps: u64, mib_at: impl Fn(u64) -> u64) -> Program {
    let host = Host {
        cgroup_memory_limit_bytes: Some(64 * GIB),
        cgroup_memory_bytes: Some(4 * GIB),
        memory_available_bytes: Some(500 * GIB),
        ..Host::default()
    };
    let mut program = program.with(Record::Host(Box::new(host))).work(gpu);
    for finished in 0..steps {
        let (t, bytes) = (program.t, GIB + mib_at(finished) * MIB);
        let steps = Some(Steps {
            finished,
            ..Steps::default()
        });
        program = program
            .launch(gpu, 1000)
            .with(Record::Sample(Sample {
                t,
                steps,
                ..Sample::default()
            }))
            .with(Record::Resident(Resident { t, bytes }))
            .wait(SECOND);
    }
    program
}

fn alone(steps: u64, mib_at: impl Fn(u64) -> u64) -> Program {
    train(Program::new(7), 0, steps, mib_at).exit(0)
}

/// Up to 63 MiB of batches that come and go.
fn noise(step: u64) -> u64 {
    step.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58
}

#[track_caller]
fn assert_near(report: &Report, fact: &str, expected: u64) {
    assert_eq!(problems(report), ["host-growth"]);
    let found = report.findings[0].evidence.facts[fact].as_u64().unwrap();
    assert!(
        found.abs_diff(expected) <= expected / 20,
        "{fact}: {found}, not {expected}"
    );
}

#[test]
fn a_leak_has_its_rate_and_its_time_left() {
    let shapes: [&dyn Fn(u64) -> u64; 5] = [
        &|step| 8 * step,
        &|step| 8 * step + noise(step),
        // After a warm-up; with a checkpoint's copy at the end; and with everything freed at the end.
        &|step| 8 * step + 100 * step.min(20),
        &|step| 8 * step + if step == 999 { 9000 } else { 0 },
        &|step| if step == 999 { 0 } else { 8 * step },
    ];
    for shape in shapes {
        assert_near(&report([alone(1000, shape)]), "bytes_per_step", 8 * MIB);
    }
    let plain = report([alone(1000, shapes[0])]);
    assert_near(&plain, "steps_until_full", 60 * 1024 / 8 - 1000);
    assert_near(&plain, "seconds_until_full", 60 * 1024 / 8 - 1000);
}

#[test]
fn ranks_that_leak_share_their_nodes_room() {
    let ranks =
        (0..4).map(|rank| train(Program::rank(rank, 4), rank, 500, |step| 8 * step).running());
    let report = report(ranks);
    assert_eq!(report.findings[0].ranks, [0, 1, 2, 3]);
    assert_near(&report, "seconds_until_full", 60 * 1024 / 32 - 500);
}

#[test]
fn what_an_evaluation_gathers_is_a_note_once_the_job_has_ended_well() {
    let evaluated = || {
        let backward = "site-packages/torch/autograd/graph.py:9:_engine_run_backward < a.py:3:main";
        let mut program = Program::new(7).work(0).alloc(0, MIB, backward);
        for _ in 0..9 {
            program = program
                .alloc(0, MIB, "a.py:5:main")
                .free(0, MIB, "a.py:5:main");
        }
        train(program, 0, 100, |step| 80 * step)
    };
    let ended = assert_quiet([evaluated().exit(0)]);
    assert_eq!(ended.findings[0].id.as_str(), "host-growth");
    assert_eq!(problems(&report([evaluated().running()])), ["host-growth"]);
}

#[test]
fn what_levels_off_is_no_leak() {
    for filled_at in [20, 300, 600, 900] {
        assert_quiet([alone(1000, |step| 8 * step.min(filled_at) + noise(step))]);
    }
    // A cache that is read at random, and one that grows with the longest input so far.
    assert_quiet([alone(1000, |step| {
        (8000.0 * (1.0 - (step as f64 / -400.0).exp())) as u64
    })]);
    assert_quiet([alone(1000, |step| (900.0 * (step as f64).ln_1p()) as u64)]);
    // Predictions that each epoch drops, one large buffer, and a job of a few steps.
    assert_quiet([alone(1000, |step| 8 * (step % 250))]);
    assert_quiet([alone(1000, |step| {
        step / 50 + if step > 700 { 4000 } else { 0 }
    })]);
    assert_quiet([alone(6, |step| 500 * step)]);
}
