//! The host's memory and limits, from `/proc` and the cgroup file system.

use std::path::{Path, PathBuf};

use gpuwatch_trace::{Host, Micros};

use super::procfs::{self, field, number, read};
use crate::sys;

pub fn measure(t: Micros) -> Host {
    let status = read("/proc/self/status").unwrap_or_default();
    let memory = read("/proc/meminfo").unwrap_or_default();
    let huge = |name| field(&memory, name)?.checked_mul(field(&memory, "Hugepagesize")?);
    let task_limits = ["/proc/sys/kernel/threads-max", "/proc/sys/kernel/pid_max"];
    let load = read("/proc/loadavg").unwrap_or_default();
    let shm = sys::space(Path::new("/dev/shm"));
    let mut host = Host {
        t,
        virtual_bytes: field(&status, "VmSize"),
        data_bytes: field(&status, "VmData"),
        resident_bytes: field(&status, "VmRSS"),
        hugetlb_bytes: field(&status, "HugetlbPages"),
        threads: field(&status, "Threads"),
        memory_total_bytes: field(&memory, "MemTotal"),
        memory_available_bytes: field(&memory, "MemAvailable"),
        swap_total_bytes: field(&memory, "SwapTotal"),
        overcommit_mode: number("/proc/sys/vm/overcommit_memory"),
        commit_limit_bytes: field(&memory, "CommitLimit"),
        committed_bytes: field(&memory, "Committed_AS"),
        huge_pages_total_bytes: huge("HugePages_Total"),
        huge_pages_free_bytes: huge("HugePages_Free"),
        process_limit: sys::limit(libc::RLIMIT_NPROC),
        system_task_limit: task_limits.iter().filter_map(number).min(),
        system_tasks: load
            .split([' ', '/'])
            .nth(4)
            .and_then(|tasks| tasks.parse().ok()),
        address_space_limit_bytes: sys::limit(libc::RLIMIT_AS),
        shm_total_bytes: shm.map(|(total, _)| total),
        shm_free_bytes: shm.map(|(_, free)| free),
        ..Host::default()
    };
    add_cgroups(
        &mut host,
        Path::new("/sys/fs/cgroup"),
        &read("/proc/self/cgroup").unwrap_or_default(),
    );
    host
}

/// The process's anonymous pages, in RAM or swapped out.
pub fn own_bytes() -> Option<u64> {
    let status = read("/proc/self/status")?;
    Some(field(&status, "RssAnon")? + field(&status, "VmSwap").unwrap_or(0))
}

/// Adds the figures that take a pass over every process.
pub fn count_tasks(host: &mut Host) {
    if !procfs::is_ours() {
        return;
    }
    let user = read("/proc/self/status").and_then(|status| field(&status, "Uid"));
    let (me, mut children, mut tasks) = (u64::from(sys::pid()), 0, 0);
    for pid in sys::numbered_entries("/proc") {
        let status = read(format!("/proc/{pid}/status")).unwrap_or_default();
        children += u64::from(field(&status, "PPid") == Some(me));
        if field(&status, "Uid") == user {
            tasks += field(&status, "Threads").unwrap_or(0);
        }
    }
    host.children = Some(children);
    host.user_tasks = Some(tasks);
}

/// The process's cgroup for `controller` and those above it, innermost first. In a container the
/// inner ones may not exist: its own cgroup is mounted as the root.
fn lineage(root: &Path, membership: &str, controller: &str) -> Vec<PathBuf> {
    let entries = || {
        membership
            .lines()
            .filter_map(|line| line.split_once(':')?.1.split_once(':'))
    };
    let version_1 = entries().find(|(names, _)| names.split(',').any(|name| name == controller));
    let Some((names, path)) = version_1.or_else(|| entries().find(|(names, _)| names.is_empty()))
    else {
        return Vec::new();
    };
    let path = Path::new(path.trim_start_matches('/'));
    path.ancestors()
        .map(|path| root.join(names).join(path))
        .collect()
}

/// The lowest limit in `files` along a lineage, and the cgroup that sets it.
fn tightest<'a>(lineage: &'a [PathBuf], files: &[&str]) -> Option<(u64, &'a PathBuf)> {
    let limits = lineage
        .iter()
        .filter_map(|group| Some((first_number(group, files)?, group)));
    // Version 1 spells "no limit" as a huge number.
    limits
        .filter(|&(limit, _)| limit < 1 << 62)
        .min_by_key(|&(limit, _)| limit)
}

fn first_number(group: &Path, files: &[&str]) -> Option<u64> {
    files.iter().find_map(|file| number(group.join(file)))
}

fn add_cgroups(host: &mut Host, root: &Path, membership: &str) {
    let groups = lineage(root, membership, "memory");
    let usage = |group: &Path| first_number(group, &["memory.current", "memory.usage_in_bytes"]);
    let limit = tightest(&groups, &["memory.max", "memory.limit_in_bytes"]);
    host.cgroup_memory_limit_bytes = limit.map(|(limit, _)| limit);
    let limited = limit.map(|(_, group)| group);
    if let Some(group) = limited.or_else(|| groups.iter().find(|group| usage(group).is_some())) {
        let stat = read(group.join("memory.stat")).unwrap_or_default();
        let pages = |name| field(&stat, &format!("total_{name}")).or_else(|| field(&stat, name));
        host.cgroup_memory_bytes = usage(group);
        host.cgroup_cache_bytes = pages("active_file")
            .zip(pages("inactive_file"))
            .map(|(a, b)| a + b);
        let events = ["memory.events", "memory.oom_control"];
        host.cgroup_oom_kills = events
            .iter()
            .find_map(|file| field(&read(group.join(file))?, "oom_kill"));
    }
    if let Some((limit, group)) = tightest(&lineage(root, membership, "pids"), &["pids.max"]) {
        host.cgroup_task_limit = Some(limit);
        host.cgroup_tasks = number(group.join("pids.current"));
    }
}

/// Whether a figure has moved by 5% of its limit, or the OOM killer has struck.
pub fn has_moved(before: &Host, after: &Host) -> bool {
    let moved = |figure: fn(&Host) -> Option<u64>, limit: Option<u64>| {
        let change = figure(before)
            .zip(figure(after))
            .map(|(a, b)| a.abs_diff(b));
        change
            .zip(limit)
            .is_some_and(|(change, limit)| change > limit / 20)
    };
    before.cgroup_oom_kills != after.cgroup_oom_kills
        || moved(|host| host.memory_available_bytes, after.memory_total_bytes)
        || moved(|host| host.resident_bytes, after.memory_total_bytes)
        || moved(|host| host.shm_free_bytes, after.shm_total_bytes)
        || moved(
            |host| host.cgroup_memory_bytes,
            after.cgroup_memory_limit_bytes,
        )
        || moved(
            |host| host.cgroup_cache_bytes,
            after.cgroup_memory_limit_bytes,
        )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cgroups(name: &str, membership: &str, files: &[(&str, &str)]) -> Host {
        let root = std::env::temp_dir().join(format!("gpuwatch-{name}-{}", std::process::id()));
        for (path, text) in files {
            std::fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            std::fs::write(root.join(path), text).unwrap();
        }
        let mut host = Host::default();
        add_cgroups(&mut host, &root, membership);
        std::fs::remove_dir_all(root).unwrap();
        host
    }

    #[test]
    fn version_2_takes_the_limit_of_an_outer_cgroup() {
        let files = [
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.current", "1\n"),
            ("job/step/pids.max", "64\n"),
            ("job/step/pids.current", "60\n"),
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "900\n"),
            (
                "job/memory.stat",
                "anon 5\ninactive_file 30\nactive_file 12\n",
            ),
            ("job/memory.events", "oom 3\noom_kill 2\n"),
        ];
        let host = cgroups("v2", "0::/job/step\n", &files);
        assert_eq!(
            (host.cgroup_memory_limit_bytes, host.cgroup_memory_bytes),
            (Some(1000), Some(900))
        );
        assert_eq!(
            (host.cgroup_cache_bytes, host.cgroup_oom_kills),
            (Some(42), Some(2))
        );
        assert_eq!(
            (host.cgroup_task_limit, host.cgroup_tasks),
            (Some(64), Some(60))
        );
    }

    #[test]
    fn version_1_in_a_container_without_a_limit() {
        let files = [
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/memory.usage_in_bytes", "77\n"),
            (
                "memory/memory.oom_control",
                "oom_kill_disable 0\noom_kill 1\n",
            ),
        ];
        let host = cgroups("v1", "4:memory:/docker/abc\n0::/\n", &files);
        assert_eq!(
            (host.cgroup_memory_limit_bytes, host.cgroup_memory_bytes),
            (None, Some(77))
        );
        assert_eq!(host.cgroup_oom_kills, Some(1));
    }
}
