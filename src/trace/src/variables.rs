//! The environment variables that gpuwatch knows. Recorder, analysis and doctor all name them from
//! here, so the analysis cannot come to read one that is not recorded.

#![allow(non_upper_case_globals)]

macro_rules! recorded {
    ($($name:ident)*) => {
        $(pub const $name: &str = stringify!($name);)*

        /// The only variables that are ever recorded. Each is named in full: a prefix would one day
        /// match a secret.
        pub const RECORDED: &[&str] = &[$($name),*];
    };
}

recorded! {
    GPUWATCH_RUN
    // The driver and the container runtime.
    CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER CUDA_MODULE_LOADING NVIDIA_VISIBLE_DEVICES
    // Allocators, and caps on memory.
    PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF PYTORCH_NO_CUDA_MEMORY_CACHING
    XLA_CLIENT_MEM_FRACTION XLA_PYTHON_CLIENT_MEM_FRACTION XLA_PYTHON_CLIENT_PREALLOCATE
    CUPY_GPU_MEMORY_LIMIT
    CUDA_MPS_PINNED_DEVICE_MEM_LIMIT CUDA_DEVICE_MEMORY_LIMIT CUDA_DEVICE_MEMORY_LIMIT_0
    // Where generated code is kept.
    TORCHINDUCTOR_CACHE_DIR
    // torchrun, Accelerate, DeepSpeed and Lightning.
    RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE LOCAL_SIZE GROUP_RANK GROUP_WORLD_SIZE
    NODE_RANK CROSS_RANK MASTER_ADDR MASTER_PORT
    TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS
    // SLURM.
    SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURM_NTASKS SLURM_NNODES SLURM_JOB_ID
    SLURM_STEP_ID SLURM_STEPID SLURM_STEP_NUM_TASKS SLURM_RESTART_COUNT
    // MPI.
    OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE
    OMPI_MCA_ess_base_jobid PMIX_RANK PMIX_NAMESPACE PMI_RANK PMI_SIZE PMI_KVSNAME PMI_JOBID
    MPI_LOCALRANKID MPI_LOCALNRANKS
    // Ray and vLLM.
    RAY_JOB_ID VLLM_DP_RANK VLLM_DP_RANK_LOCAL VLLM_DP_SIZE
}

/// How one family of launchers tells a process its place. In each list, the first that is set wins.
pub struct RankVariables {
    pub rank: &'static [&'static str],
    pub local_rank: &'static [&'static str],
    pub world_size: &'static [&'static str],
    pub ranks_per_node: &'static [&'static str],
}

/// torchrun, Accelerate, DeepSpeed, Lightning and Ray Train.
pub const TORCH: RankVariables = RankVariables {
    rank: &[RANK],
    local_rank: &[LOCAL_RANK],
    world_size: &[WORLD_SIZE],
    ranks_per_node: &[LOCAL_WORLD_SIZE, LOCAL_SIZE],
};

pub const MPI: RankVariables = RankVariables {
    rank: &[OMPI_COMM_WORLD_RANK, PMI_RANK, PMIX_RANK],
    local_rank: &[OMPI_COMM_WORLD_LOCAL_RANK, MPI_LOCALRANKID, SLURM_LOCALID],
    world_size: &[OMPI_COMM_WORLD_SIZE, PMI_SIZE, SLURM_STEP_NUM_TASKS],
    ranks_per_node: &[OMPI_COMM_WORLD_LOCAL_SIZE, MPI_LOCALNRANKS],
};

pub const SLURM: RankVariables = RankVariables {
    rank: &[SLURM_PROCID],
    local_rank: &[SLURM_LOCALID],
    world_size: &[SLURM_STEP_NUM_TASKS, SLURM_NTASKS],
    ranks_per_node: &[],
};

/// In the order of precedence: torchrun's variables win under `srun` or `mpirun`.
pub const FAMILIES: [RankVariables; 3] = [TORCH, MPI, SLURM];

/// Variables that name a whole job, and others on which all ranks of one launch agree.
pub const JOB_NAMES: &[&str] = &[GPUWATCH_RUN, SLURM_JOB_ID, RAY_JOB_ID];
#[rustfmt::skip]
pub const LAUNCH_SETTINGS: &[&str] = &[
    MASTER_ADDR, MASTER_PORT, WORLD_SIZE, TORCHELASTIC_RUN_ID, SLURM_STEP_ID,
    PMIX_NAMESPACE, OMPI_MCA_ess_base_jobid, PMI_KVSNAME, PMI_JOBID,
];

/// Variables that limit a process's GPU memory.
#[rustfmt::skip]
pub const MEMORY_CAPS: &[&str] = &[
    XLA_CLIENT_MEM_FRACTION, XLA_PYTHON_CLIENT_MEM_FRACTION, CUPY_GPU_MEMORY_LIMIT,
    CUDA_MPS_PINNED_DEVICE_MEM_LIMIT, CUDA_DEVICE_MEMORY_LIMIT, CUDA_DEVICE_MEMORY_LIMIT_0,
];

/// How the names start of variables that hold settings of the driver or an allocator, and no name.
pub const PUBLIC_PREFIXES: &[&str] = &["CUDA_", "NVIDIA_", "PYTORCH_", "XLA_", "CUPY_"];
