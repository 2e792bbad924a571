#!/usr/bin/env bash
# Train on two nodes of eight GPUs: sbatch examples/slurm.sh DATA RUN
# Two minutes before the time limit, SIGTERM makes the run save and stop. Submit the same line again to resume.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail
data=$1 run=$2

if [ -f "$run/config.yaml" ]; then
    arguments=(--resume "$run")
else
    arguments=("$data" --model maskrcnn-r50 --out "$run")
fi
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# By default, torchrun kills its ranks 30 s after a signal, and --kill-on-bad-exit kills rank 0 when another node exits.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120
srun --kill-on-bad-exit=0 --wait=120 torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m tercel train "${arguments[@]}"
