//! The host's side: its memory, its limits and forks. A figure that could not be read is null.

use crate::{Micros, SiteId};

data! {
    /// The host's memory and limits. Written at the start, when a figure moves by 5% of its limit,
    /// after a child is killed, when pinned memory is refused, and at the end.
    pub struct Host {
        /// When.
        pub t: Micros,
        /// The process's virtual size.
        pub virtual_bytes: Option<u64>,
        /// Its private writable mappings: about what a fork has to commit again.
        pub data_bytes: Option<u64>,
        /// Its resident size.
        pub resident_bytes: Option<u64>,
        /// Its explicit huge pages.
        pub hugetlb_bytes: Option<u64>,
        /// Its threads.
        pub threads: Option<u64>,
        /// Its children that have not been collected. Counted at a failed fork only.
        pub children: Option<u64>,
        /// The machine's RAM.
        pub memory_total_bytes: Option<u64>,
        /// RAM that can be had without swapping.
        pub memory_available_bytes: Option<u64>,
        /// The machine's swap space.
        pub swap_total_bytes: Option<u64>,
        /// `vm.overcommit_memory`: 0 heuristic, 1 always, 2 strict.
        pub overcommit_mode: Option<u64>,
        /// What may be committed in strict mode.
        pub commit_limit_bytes: Option<u64>,
        /// What is committed.
        pub committed_bytes: Option<u64>,
        /// The machine's pool of explicit huge pages.
        pub huge_pages_total_bytes: Option<u64>,
        /// The free part of that pool.
        pub huge_pages_free_bytes: Option<u64>,
        /// `RLIMIT_NPROC`; null if unlimited.
        pub process_limit: Option<u64>,
        /// This user's visible threads, which count against it. Counted at a failed fork only.
        pub user_tasks: Option<u64>,
        /// The lower of `kernel.threads-max` and `kernel.pid_max`.
        pub system_task_limit: Option<u64>,
        /// The machine's threads.
        pub system_tasks: Option<u64>,
        /// `RLIMIT_AS`; null if unlimited.
        pub address_space_limit_bytes: Option<u64>,
        /// The size of `/dev/shm`.
        pub shm_total_bytes: Option<u64>,
        /// Its free space.
        pub shm_free_bytes: Option<u64>,
        /// The tightest memory limit among the process's cgroup and those above it.
        pub cgroup_memory_limit_bytes: Option<u64>,
        /// That cgroup's use, page cache included.
        pub cgroup_memory_bytes: Option<u64>,
        /// The part of it that is page cache, which the kernel can drop.
        pub cgroup_cache_bytes: Option<u64>,
        /// Processes that the kernel's OOM killer has ended in that cgroup so far.
        pub cgroup_oom_kills: Option<u64>,
        /// The tightest `pids.max`, likewise.
        pub cgroup_task_limit: Option<u64>,
        /// That cgroup's threads.
        pub cgroup_tasks: Option<u64>,
    }

    /// The process's own memory on the host. It follows each sample that the clock asks for.
    pub struct Resident {
        /// When.
        pub t: Micros,
        /// Its anonymous pages, in RAM or swapped out. Mapped files and shared memory are not in it.
        pub bytes: u64,
    }

    /// A call of `fork`, seen from the parent. Those that succeed are written within a rate budget.
    pub struct Fork {
        /// When it returned.
        pub t: Micros,
        /// The child's process id; null if it failed.
        pub child: Option<u32>,
        /// Why it failed: 11 is `EAGAIN`, 12 is `ENOMEM`.
        pub errno: Option<i32>,
        /// Where.
        pub site: Option<SiteId>,
        /// The process's successful forks since its first line, this one included.
        pub forks: u64,
        /// The evidence, if it failed.
        pub host: Option<Box<Host>>,
    }
}
