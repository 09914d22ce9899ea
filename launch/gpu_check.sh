#!/usr/bin/env bash
# Run this on one GPU before you book a cluster: it tests the recipes there, and then times four of them.
#   bash launch/gpu_check.sh [gpu_check.md]
# It needs no network, and only torch, transformers, accelerate, peft, tyro and pytest. Without a GPU it runs small.
source "$(dirname "$0")/env.sh"
report="$(realpath "${1:-gpu_check.md}")"
cd "$root"
export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
((gpus > 0)) || echo "There is no GPU here, so the check runs small, on the CPU."
status=0
python -m pytest -q -p no:cacheprovider tests/gpu || status=$?
# The last case to begin may compile for a minute and a half, and all should end within eight.
python -m benchmarks.gpu --seconds "$((${LIMIT:-480} - 90 - SECONDS))" --out "$report" || status=$?
echo "The check has $( ((status)) && echo FAILED || echo passed), in $SECONDS s. The table is in $report"
exit "$status"
