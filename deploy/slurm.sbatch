#!/bin/bash
# Records a torchrun job on two nodes, then reports on it: sbatch deploy/slurm.sbatch train.py
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
# One task starts all of a node's ranks and their loaders, so it needs the processors of all of them.
#SBATCH --cpus-per-task=32
#SBATCH --mem=256G

# gpuwatch and this directory must both be on a file system that every node sees.
export GPUWATCH_DIR="$PWD/trace/$SLURM_JOB_ID"
library=$(gpuwatch lib) || exit
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Some versions of srun do not take the number of processors from sbatch.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" env LD_PRELOAD="$library${LD_PRELOAD:+:$LD_PRELOAD}" \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first_node:29400" "$@"
status=$?

gpuwatch-report "$GPUWATCH_DIR"
exit "$status"
