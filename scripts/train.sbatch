#!/usr/bin/env bash
# Trains under SLURM. Options before the script's name win over those below; arguments after it are the job's:
#   sbatch --nodes 2 --gpus-per-node 8 scripts/train.sbatch job.yaml [key=value]...
# Submit it where PYTHON, or else python3, has Shardline installed.
#SBATCH --job-name=shardline
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
# Five minutes before the time limit, the run saves and exits.
#SBATCH --signal=TERM@300
# After pre-emption or a node's failure, it is queued again and continues from its last checkpoint.
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export MAX_RESTARTS=${MAX_RESTARTS:-3}
# Each node's task starts a rank for each of its GPUs. From SLURM 22.05, srun gives it one core unless told otherwise.
exec srun --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" --label \
  "${PYTHON:-python3}" -m shardline train "$@"
