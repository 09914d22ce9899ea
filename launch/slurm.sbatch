#!/usr/bin/env bash
# One recipe on several nodes. Before the time limit the ranks save, and the job queues itself again if it has got on.
#   sbatch launch/slurm.sbatch recipes/cpt_packed.py --model ... --data ... --out ... --engine fsdp --global-batch 256
# Options given to sbatch override the lines below: --signal=B:USR1@900 leaves 15 minutes for a step and a save.
# NPROC (one per GPU), PORT and RESTARTS come from the environment.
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
ONEPAN_LAUNCHER="$(mktemp -d)"  # see common/signals.py
export ONEPAN_LAUNCHER
trap 'rm -rf "$ONEPAN_LAUNCHER"' EXIT

ending=""
trap 'ending=requeue; touch "$ONEPAN_LAUNCHER/stop"' USR1
trap 'ending=cancel; touch "$ONEPAN_LAUNCHER/stop"' TERM
# SLURM's signals reach the ranks themselves. torchrun must sit them out, or it would kill the ranks as they save.
torchrun='import signal, torch.distributed.run as torchrun
for number in (signal.SIGTERM, signal.SIGUSR1): signal.signal(number, lambda *_: None)
torchrun.main()'
srun --kill-on-bad-exit python -c "$torchrun" --signals-to-handle SIGINT \
  --nnodes "$SLURM_NNODES" --nproc-per-node "${NPROC:-gpu}" --max-restarts "${RESTARTS:-0}" --rdzv-backend c10d \
  --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$head_node:${PORT:-$((20000 + SLURM_JOB_ID % 10000))}" "$@" &
job=$!
wait "$job"  # or until a signal comes
status=$?

if [[ -n "$ending" ]]; then
  limit="$(date +%s -d "$(SLURM_TIME_FORMAT=standard squeue -h -j "$SLURM_JOB_ID" -o %e)" 2> /dev/null)" || limit=$((2 ** 62))
  while kill -0 "$job" 2> /dev/null && [[ "$ending" == cancel || "$(date +%s)" -lt $((limit - 10)) ]]; do
    sleep 0.5
  done
  if kill -0 "$job" 2> /dev/null; then
    echo "onepan: the ranks have not saved before the time limit; raise the margin in --signal=B:USR1@SECONDS" >&2
    status=1
  else
    wait "$job"
    status=$?
  fi
fi
if [[ -e "$ONEPAN_LAUNCHER/stopped" ]]; then
  status=143
fi
if [[ "$ending" == requeue && "$status" != 0 ]]; then
  if [[ -e "$ONEPAN_LAUNCHER/progress" ]]; then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "onepan: error: this job has saved nothing, so it is not queued again" >&2
  fi
fi
exit "$status"
