//! Home GPUs, strays and sharing.

use gpuwatch_analysis::Role;

use crate::kit::*;

const LOAD: &str = "/env/site-packages/torch/serialization.py:5:load < train.py:41:resume";

#[test]
fn a_stray_that_holds_more_than_home_is_still_the_stray() {
    let report = report((0..4).map(|rank| {
        let program = Program::rank(rank, 4).work(rank);
        let program = if rank == 0 {
            program
        } else {
            program.open(0, LOAD).alloc(0, 3 * GIB, LOAD)
        };
        program.exit(0)
    }));
    assert_eq!(problems(&report), ["stray-context:checkpoint-load"]);
    let finding = &report.findings[0];
    assert_eq!(
        (&finding.ranks[..], finding.gpu.clone()),
        (&[1, 2, 3][..], Some(uuid(0)))
    );
    assert_eq!(
        (line(&finding.site), finding.bytes),
        (Some(41), Some(9 * GIB))
    );
    assert_eq!(
        finding.fix.code.as_deref(),
        Some(r#"state = torch.load(path, map_location="cpu")"#)
    );
}

#[test]
fn the_opening_stack_gives_the_cause() {
    let gather = "/env/site-packages/torch/distributed/distributed_c10d.py:7:all_gather_object";
    for (stack, cause) in [
        (
            "lib.py:3:<module> < <frozen importlib._bootstrap>:1:_load < train.py:1:<module>",
            "import-time",
        ),
        (
            "/env/site-packages/torch/cuda/memory.py:2:empty_cache < train.py:3:main",
            "empty-cache",
        ),
        (
            &format!(
                "/env/site-packages/torch/serialization.py:5:load < {gather} < train.py:3:main"
            ),
            "collective",
        ),
        ("train.py:3:main", "default-device"),
    ] {
        let report = report([
            Program::rank(0, 2).work(0).exit(0),
            Program::rank(1, 2).open(0, stack).work(1).exit(0),
        ]);
        assert_eq!(problems(&report), [format!("stray-context:{cause}")]);
        assert_eq!(
            (line(&report.findings[0].site), report.findings[0].bytes),
            (Some(3), None)
        );
    }
}

#[test]
fn a_mistake_on_many_gpus_is_one_finding_for_each_and_one_verdict() {
    let everywhere = |rank| {
        let others = (0..4).filter(|&gpu| gpu != rank);
        others.fold(Program::rank(rank, 4).work(rank), |program, gpu| {
            program.open(gpu, LOAD).alloc(gpu, MIB, LOAD)
        })
    };
    let report = report((0..4).map(|rank| everywhere(rank).exit(0)));
    assert_eq!((report.findings.len(), report.groups.len()), (4, 1));
    assert!(
        report.groups[0].summary.contains("12 contexts"),
        "{}",
        report.groups[0].summary
    );
}

#[test]
fn every_mapping_of_ranks_to_their_own_gpus_is_quiet() {
    for mapping in [[3, 2, 1, 0], [1, 2, 3, 0], [0, 1, 2, 3]] {
        let report = assert_quiet(
            (0..4).map(|rank| Program::rank(rank, 4).work(mapping[rank as usize]).exit(0)),
        );
        let homes: Vec<_> = report
            .processes
            .iter()
            .map(|process| process.home_gpus.clone())
            .collect();
        assert_eq!(homes, mapping.map(|gpu| Some(vec![uuid(gpu)])));
    }
    assert_quiet((0..2).map(|rank| {
        Program::rank(rank, 2)
            .work(2 * rank)
            .work(2 * rank + 1)
            .exit(0)
    }));
    assert_quiet((0..4).map(|rank| {
        Program::rank(rank, 4)
            .work(rank)
            .work((rank + 1) % 4)
            .exit(0)
    }));
    assert_quiet((0..8).map(|rank| Program::rank(rank, 8).work(rank % 4).exit(0)));
    assert_quiet([(0..4).fold(Program::new(7), Program::work).exit(0)]);
}

#[test]
fn steady_work_on_the_default_gpu_is_stray_if_that_is_another_ranks() {
    let report = report([
        Program::rank(0, 2).work(0).exit(0),
        Program::rank(1, 2).work(1).work(0).exit(0),
    ]);
    assert_eq!(problems(&report), ["stray-context:default-device"]);
}

#[test]
fn an_import_explains_a_context() {
    let importer = Program::rank(1, 2)
        .work(1)
        .open(0, "train.py:20:share")
        .import(0, GIB);
    assert_quiet([Program::rank(0, 2).work(0).exit(0), importer.exit(0)]);
}

#[test]
fn without_work_to_go_by_the_home_is_unknown_and_said_to_be() {
    let program = Program::new(7)
        .open(1, "a.py:1:f")
        .alloc(1, GIB, "a.py:2:f");
    let report = assert_quiet([program
        .open(2, "a.py:3:f")
        .alloc(2, MIB, "a.py:4:f")
        .exit(0)]);
    assert_eq!(report.processes[0].home_gpus, None);
    assert!(
        report.findings[0]
            .summary
            .contains("cannot tell which GPU is home")
    );
}

#[test]
fn sharing_is_a_warning_only_while_a_visible_gpu_is_idle() {
    let report = report((0..2).map(|rank| Program::rank(rank, 2).work(0).exit(0)));
    assert_eq!(problems(&report), ["shared-gpu"]);
    assert_eq!(report.findings[0].ranks, [0, 1]);
}

#[test]
fn a_helper_inherits_its_rank_and_is_none() {
    let rank = Program::rank(0, 1).work(0);
    let helper = Program::new(300)
        .child_of(&rank)
        .open(0, "tokens.py:8:start");
    let report = report([rank.exit(0), helper.exit(0)]);
    assert_eq!(problems(&report), ["stray-context:helper-process"]);
    assert_eq!(report.findings[0].pids, [300]);
    assert_eq!(
        (report.processes[1].role, report.processes[1].rank),
        (Role::Helper, None)
    );
}

#[test]
fn a_helper_that_computes_is_left_alone() {
    let rank = Program::rank(0, 1).work(0);
    let scorer = Program::new(300)
        .child_of(&rank)
        .open(0, "score.py:1:f")
        .alloc(0, GIB, "score.py:2:f")
        .launch(0, 2);
    assert_quiet([rank.exit(0), scorer.exit(0)]);
}
