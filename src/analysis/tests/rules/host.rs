//! Forks, host limits and the environment.

use gpuwatch_trace::{Child, Environment, Failure, Fork, ForkedFrom, Host, Record, Sample};

use crate::kit::*;

fn reading(host: Host) -> Record {
    Record::Host(Box::new(host))
}

#[test]
fn a_failed_fork_is_blamed_only_on_a_limit_that_shows() {
    let strict = |committed| Host {
        data_bytes: Some(20 * GIB),
        overcommit_mode: Some(2),
        commit_limit_bytes: Some(200 * GIB),
        committed_bytes: Some(committed),
        ..Host::default()
    };
    for (errno, host, cause) in [
        (12, strict(190 * GIB), "overcommit"),
        (12, strict(GIB), "unknown"),
        (11, strict(GIB), "process-limit"),
    ] {
        let fork = Fork {
            errno: Some(errno),
            host: Some(Box::new(host)),
            ..Fork::default()
        };
        let report = report([Program::new(7).work(0).with(Record::Fork(fork)).exit(1)]);
        assert_eq!(problems(&report), [format!("fork-failed:{cause}")]);
    }
}

#[test]
fn page_cache_does_not_fill_a_cgroup() {
    let cgroup = |cache| {
        let host = Host {
            cgroup_memory_limit_bytes: Some(32 * GIB),
            cgroup_memory_bytes: Some(31 * GIB),
            cgroup_cache_bytes: Some(cache),
            ..Host::default()
        };
        Program::new(7).work(0).with(reading(host)).exit(0)
    };
    assert_quiet([cgroup(20 * GIB)]);
    assert_eq!(problems(&report([cgroup(GIB)])), ["host-memory:cgroup"]);
}

#[test]
fn pinned_memory_adds_up_over_a_node() {
    let job = |pinned_peak| {
        (0..4).map(move |rank| {
            let host = reading(Host {
                memory_total_bytes: Some(64 * GIB),
                ..Host::default()
            });
            let sample = Record::Sample(Sample {
                pinned_peak,
                ..Sample::default()
            });
            Program::rank(rank, 4)
                .work(rank)
                .with(host)
                .with(sample)
                .exit(0)
        })
    };
    assert_quiet(job(2 * GIB));
    assert_eq!(problems(&report(job(12 * GIB))), ["host-memory:pinned"]);
}

#[test]
fn a_worker_without_a_trace_is_known_from_its_parent_and_the_cgroup() {
    let kills = |count| {
        reading(Host {
            cgroup_oom_kills: Some(count),
            ..Host::default()
        })
    };
    let death = Record::Child(Child {
        t: SECOND,
        pid: 99,
        status: None,
        signal: Some(9),
    });
    let parent = Program::new(7).with(kills(3)).work(0).with(death);
    let report = report([parent.clone().with(kills(4)).exit(1)]);
    assert_eq!(
        (problems(&report), &report.findings[0].pids[..]),
        (vec!["killed".to_owned()], &[99][..])
    );
    assert_eq!(report.findings[0].evidence.facts["oom_killer"], true);
    assert_quiet([parent.with(kills(3)).exit(0)]);
}

#[test]
fn a_late_list_of_gpus_matters_only_if_it_would_have_moved_the_process() {
    let late = |list: &str| {
        let env = [("CUDA_VISIBLE_DEVICES".to_owned(), list.to_owned())].into();
        Program::new(7)
            .with(Record::Environment(Environment {
                env,
                ..Environment::default()
            }))
            .work(0)
            .exit(0)
    };
    assert_eq!(problems(&report([late("2")])), ["late-visible-devices"]);
    assert_quiet([late("0")]);
}

#[test]
fn a_forked_child_is_at_fault_for_using_cuda_and_not_for_cleaning_up() {
    let job = |call: &str| {
        let mut parent = Program::new(7).work(0);
        let (init_site, fork_site) = (
            parent.site("lib.py:2:<module>"),
            parent.site("train.py:30:main"),
        );
        let mut child = Program::new(8).child_of(&parent);
        child.header.forked_from = Some(ForkedFrom {
            id: parent.header.id.clone(),
            pid: 7,
            initialised: true,
            init_site,
            fork_site,
        });
        child.records = vec![Record::Failure(Failure {
            call: call.into(),
            result: 3,
            ..Failure::default()
        })];
        [parent.exit(0), child.exit(0)]
    };
    let report = report(job("cuMemAlloc_v2"));
    assert_eq!(
        (problems(&report), line(&report.findings[0].site)),
        (vec!["cuda-after-fork".to_owned()], Some(2))
    );
    assert_quiet(job("cuMemFree_v2"));
}
