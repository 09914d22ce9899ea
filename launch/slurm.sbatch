#!/usr/bin/env bash
# One recipe on several nodes. Five minutes before the time limit the ranks save, and the job queues itself again.
#   sbatch launch/slurm.sbatch recipes/cpt_packed.py --model ... --data ... --out ... --engine fsdp --global-batch 256
# Options given to sbatch override the lines below. NPROC (one per GPU), PORT and RESTARTS come from the environment.
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=64 --time=04:00:00
#SBATCH --signal=B:USR1@300 --requeue --open-mode=append
set -u
(($#)) || { echo "onepan: error: name a recipe and its flags after slurm.sbatch" >&2; exit 2; }
# sbatch runs a copy of this file, so the environment is looked for in the folder that the job was submitted from.
if [[ -z "${VIRTUAL_ENV:-}" && "${CONDA_DEFAULT_ENV:-base}" == base && -f .venv/bin/activate ]]; then
  # shellcheck source=/dev/null
  source .venv/bin/activate
fi
head_node="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)"
export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"  # some versions of srun do not inherit it

trap 'ending=requeue; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap 'ending=cancel' TERM  # SLURM sends this to the ranks too, and they need time to save
ending=""
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${NPROC:-gpu}" --max-restarts "${RESTARTS:-0}" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head_node:${PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
  --signals-to-handle SIGTERM,SIGINT,SIGUSR1 --shutdown-timeout 280 "$@" &
job=$!
wait "$job"
status=$?
while [[ -n "$ending" ]] && kill -0 "$job" 2> /dev/null; do  # a trap has cut the wait short
  wait "$job"
  status=$?
done
if [[ "$ending" == requeue && "$status" != 0 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
