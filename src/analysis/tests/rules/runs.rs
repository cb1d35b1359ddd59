//! Runs, attempts, nodes and ends.

use gpuwatch_analysis::{End, Observed, Outcome, Severity};
use gpuwatch_trace::{Child, Idle, Record, Reparented};

use crate::kit::*;

fn healthy(rank: u32, world: u32) -> Program {
    Program::rank(rank, world).work(rank % 4).exit(0)
}

fn crashing(rank: u32, world: u32) -> Program {
    Program::rank(rank, world)
        .work(rank % 4)
        .refuse(rank % 4, 20 * GIB, GIB, None)
        .exit(1)
}

#[test]
fn yesterdays_crash_is_not_todays() {
    let today = (0..2).map(|rank| healthy(rank, 2).under(51, "torchrun").later(80_000));
    let report = assert_quiet(today.chain((0..2).map(|rank| crashing(rank, 2))));
    assert_eq!((report.processes.len(), report.other_runs.len()), (2, 1));
    assert_eq!(report.other_runs[0].outcome, Outcome::Failed);
}

#[test]
fn workers_are_numbered_as_they_started_when_pids_wrap_around() {
    let pids = [32_766, 32_767, 300, 301];
    let worker = |(pid, gpu)| Program::new(pid).under(32_760, "python").work(gpu).exit(0);
    let report = assert_quiet(pids.into_iter().zip(0..).map(worker));
    let numbered = report.processes.iter().map(|own| (own.pid, own.rank));
    assert_eq!(
        Vec::from_iter(numbered),
        Vec::from_iter(pids.into_iter().zip((0..).map(Some)))
    );
}

#[test]
fn a_restart_is_an_attempt_with_its_reason() {
    let second = (0..2).map(|rank| {
        healthy(rank, 2)
            .var("TORCHELASTIC_RESTART_COUNT", 1)
            .later(5)
    });
    let report = report(second.chain([healthy(0, 2), crashing(1, 2)]));
    let outcomes: Vec<Outcome> = report
        .run
        .attempts
        .iter()
        .map(|attempt| attempt.outcome)
        .collect();
    assert_eq!(outcomes, [Outcome::Failed, Outcome::Finished]);
    assert!(
        report.run.attempts[0]
            .summary
            .starts_with("rank 1 was refused 20.0 GiB")
    );
    assert_eq!(report.findings[0].attempt, 1);
}

#[test]
fn clocks_that_differ_by_more_than_the_gap_between_runs_change_nothing() {
    for skew in [0, 200, -200, 50_000] {
        let place = |program: Program, rank| {
            if rank < 4 {
                program
            } else {
                program.on("node1", skew)
            }
        };
        let old = (0..8).map(|rank| place(crashing(rank, 8), rank));
        let new = (0..8).map(|rank| place(healthy(rank, 8).under(51, "torchrun").later(200), rank));
        let report = assert_quiet(old.chain(new));
        assert_eq!(
            (report.processes.len(), report.run.nodes, report.gpus.len()),
            (8, 2, 8)
        );
    }
}

#[test]
fn equal_pids_and_host_names_on_other_machines_stay_apart() {
    let mut twin = Program::rank(1, 2).on("other", 0).work(0).exit(0);
    (twin.header.pid, twin.header.host) = (100, Some("node0".into()));
    let report = assert_quiet([healthy(0, 2), twin]);
    assert_eq!(
        (
            report.processes.len(),
            report.run.nodes,
            report.findings.len()
        ),
        (2, 2, 0)
    );
}

#[test]
fn one_mistake_on_every_node_is_said_once() {
    let report = report((0..64).map(|rank| {
        let program = Program::rank(rank, 64).on(&format!("node{}", rank / 4), 0);
        if rank % 4 == 0 {
            program
        } else {
            program.open(0, "train.py:3:main")
        }
        .work(rank % 4)
        .exit(0)
    }));
    assert_eq!((report.findings.len(), report.groups.len()), (16, 1));
    assert!(
        report.groups[0]
            .summary
            .starts_with("ranks 1-3 of every node each opened a context on GPU 0 of every node")
    );
}

#[test]
fn part_of_a_job_is_never_a_clean_bill() {
    let report = report((0..4).map(|rank| healthy(rank, 8)));
    assert_eq!(problems(&report), ["missing-ranks"]);
    assert_eq!(
        (&report.findings[0].ranks[..], report.coverage.complete),
        (&[4, 5, 6, 7][..], false)
    );
}

#[test]
fn lightnings_first_process_is_rank_0_and_not_a_launcher() {
    let first = Program::new(7)
        .var("LOCAL_RANK", 0)
        .var("NODE_RANK", 0)
        .var("WORLD_SIZE", 3);
    let others = [1, 2].map(|local| {
        Program::new(7 + local)
            .child_of(&first)
            .var("LOCAL_RANK", local)
            .work(local)
            .exit(0)
    });
    let report = assert_quiet(others.into_iter().chain([first.work(0).exit(0)]));
    assert_eq!(
        Vec::from_iter(report.processes.iter().map(|process| process.rank)),
        [Some(0), Some(1), Some(2)]
    );
}

#[test]
fn a_leftover_of_an_older_run_is_in_todays_ledger() {
    let left = Program::new(5)
        .under(4, "python")
        .work(0)
        .alloc(0, 11 * GIB, "fold.py:3:f");
    let left = left
        .with(Record::Reparented(Reparented {
            t: 2 * SECOND,
            parent: 1,
        }))
        .running();
    let report = report([
        left,
        Program::new(7)
            .later(60)
            .work(0)
            .refuse(0, 4 * GIB, 2 * GIB, None)
            .exit(1),
    ]);
    assert_eq!(
        problems(&report),
        ["out-of-memory:outside-process", "orphan-process"]
    );
    assert_eq!(
        (&report.findings[1].pids[..], report.findings[1].bytes),
        (&[5][..], Some(12 * GIB))
    );
}

#[test]
fn a_job_that_outlives_its_shell_is_no_orphan() {
    let detached = Program::new(5).work(0).with(Record::Reparented(Reparented {
        t: 2 * SECOND,
        parent: 1,
    }));
    assert_quiet([detached.wait(60 * SECOND).running()]);
}

#[test]
fn killed_needs_proof() {
    let day = Some(80_000 * SECOND);
    for (alive, file_age_us, cut, end) in [
        (Some(false), None, false, End::Killed),
        (Some(true), day, false, End::Running),
        (Some(false), None, true, End::Unknown),
        (None, day, false, End::Killed),
        (None, Some(SECOND), false, End::Unknown),
        (None, None, false, End::Unknown),
    ] {
        let mut program = Program::new(7).work(0);
        program.observed = Observed {
            alive,
            parent: None,
            run_number: None,
            file_age_us,
            cut,
            locked: false,
        };
        let report = report([program]);
        assert_eq!(
            (report.processes[0].end, report.findings.len()),
            (end, usize::from(end == End::Killed))
        );
    }
}

#[test]
fn ranks_that_the_launcher_ends_are_a_remark_on_the_first_death() {
    let mut launcher = Program::new(50);
    launcher.header.command = vec!["torchrun".into()];
    let ranks: Vec<Program> = (0..3)
        .map(|rank| {
            let mut program = Program::rank(rank, 3).work(rank);
            program.header.ancestors[0].start_ticks = launcher.header.start_ticks;
            program
        })
        .collect();
    for (pid, signal) in [(101, 9), (100, 15), (102, 15)] {
        launcher = launcher.with(Record::Child(Child {
            t: 2 * SECOND,
            pid,
            status: None,
            signal: Some(signal),
        }));
    }
    let report = report(ranks.into_iter().chain([launcher.exit(1)]));
    assert_eq!(problems(&report), ["killed"]);
    assert_eq!(report.findings[0].ranks, [1]);
    assert_eq!(
        report.findings[0].evidence.facts["ended_ranks"],
        serde_json::json!([0, 2])
    );
}

#[test]
fn a_failure_that_is_not_about_memory_is_only_noted() {
    let report = assert_quiet([
        Program::rank(0, 2).work(0).exit(1),
        Program::rank(1, 2).work(1),
    ]);
    assert_eq!(
        (report.run.outcome, report.worst()),
        (Outcome::Failed, Some(Severity::Note))
    );
}

#[test]
fn a_hang_says_whether_the_mapping_is_the_cause() {
    for (second_gpu, mapping_ok) in [(1, true), (0, false)] {
        let report = report([(0, 0), (1, second_gpu)].map(|(rank, gpu)| {
            let mut program = Program::rank(rank, 2).work(gpu).running();
            let site = program.site("train.py:70:main");
            program.with(Record::Idle(Idle {
                t: 9 * SECOND,
                since: SECOND,
                site,
            }))
        }));
        let hang = report.hang.expect("both ranks are idle");
        assert_eq!(
            (hang.mapping_ok, hang.idle_us),
            (Some(mapping_ok), 8 * SECOND)
        );
        assert_eq!(line(&report.processes[1].last_site), Some(70));
    }
}
