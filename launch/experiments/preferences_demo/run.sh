#!/usr/bin/env bash
# On a CPU: DPO and a reward model, on the first 900 pairs of a file. Both are scored on the next 200.
#   bash launch/experiments/preferences_demo/run.sh PAIRS [flags for both runs]
source "$(dirname "$0")/../setup.sh"
pairs="${1:?the first argument is a file of preference pairs}"

[[ -f "$out/data/train.jsonl" ]] || program split_rows --data "$pairs" --train 900 --test 200 --out "$out/data"
both=(--model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --data "$out/data/train.jsonl"
  --eval-data "$out/data/test.jsonl" --eval-rows 200 --eval-steps 0 --save-steps 0)
train dpo "${both[@]}" --global-batch 8 --max-steps 12 --lr 2e-5 --dtype bf16 --out "$out/dpo" "${@:2}"
train reward_model "${both[@]}" --global-batch 16 --epochs 1 --out "$out/reward" "${@:2}"
tool report --each "$out"/{dpo,reward} --plot "$out/report.png" --figures loss accuracy
