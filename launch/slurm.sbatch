#!/usr/bin/env bash
# One recipe on several nodes. Five minutes before the time limit the ranks save, and the job queues itself again.
#   sbatch launch/slurm.sh recipes/cpt_packed.py --model ... --data ... --out ... --engine fsdp --global-batch 256
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=64 --time=04:00:00
#SBATCH --signal=B:USR1@300 --requeue --open-mode=append
set -u
head_node="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node gpu --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
  --rdzv-endpoint "$head_node:29500" --signals-to-handle SIGTERM,SIGINT,SIGUSR1 --shutdown-timeout 280 "$@" &
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"; wait; scontrol requeue "$SLURM_JOB_ID"' USR1
wait $!
