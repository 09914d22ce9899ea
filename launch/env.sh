# shellcheck shell=bash
# Sourced by the presets. `train RECIPE FLAGS...` runs a recipe under torchrun and `tool NAME FLAGS...` a data tool.
# `program NAME FLAGS...` runs a Python file of launch/experiments/.
# NPROC sets the number of ranks (one per GPU, or one), and TORCHRUN_FLAGS replaces --standalone on a cluster.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
if [[ -z "${VIRTUAL_ENV:-}" && "${CONDA_DEFAULT_ENV:-base}" == base && -f "$root/.venv/bin/activate" ]]; then
  # shellcheck source=/dev/null
  source "$root/.venv/bin/activate"
fi
gpus="$(nvidia-smi --list-gpus 2>/dev/null | wc -l)" || gpus=0
if [[ -n "${CUDA_VISIBLE_DEVICES+set}" ]]; then
  gpus="$(awk -F, '{print NF}' <<< "$CUDA_VISIBLE_DEVICES")"
fi
NPROC="${NPROC:-$((gpus > 0 ? gpus : 1))}"
read -ra rendezvous <<< "${TORCHRUN_FLAGS:---standalone}"

# The ranks are asked to stop through a file, as common/signals.py explains.
stop_training() {
  if [[ -e "$launcher/training" ]]; then touch "$launcher/stop"; else kill -TERM "$job" 2> /dev/null || true; fi
  wait "$job" || true
  rm -rf "$launcher"
  exit 143
}
train() {
  local status=0
  launcher="$(mktemp -d)"
  ONEPAN_LAUNCHER="$launcher" TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}" \
    torchrun --nproc-per-node "$NPROC" "${rendezvous[@]}" "$root/recipes/$1.py" "${@:2}" &
  job=$!
  trap stop_training TERM INT
  wait "$job" || status=$?
  trap - TERM INT
  [[ ! -e "$launcher/stopped" ]] || status=143
  rm -rf "$launcher"
  return "$status"
}
tool() { python "$root/data_tools/$1.py" "${@:2}"; }
program() { PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" python "$root/launch/experiments/$1.py" "${@:2}"; }
