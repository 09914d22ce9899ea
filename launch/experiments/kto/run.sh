#!/usr/bin/env bash
# On a CPU: KTO on the answers of a file's first 900 pairs, each labelled alone. It is scored on the next 200 pairs.
# The rate, and the number of answers in the run, are those of DPO in preferences_demo/.
#   bash launch/experiments/kto/run.sh PAIRS [flags for kto.py]
source "$(dirname "$0")/../setup.sh"
pairs="${1:?the first argument is a file of preference pairs}"
model="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

[[ -f "$out/data/train.jsonl" ]] || program split_rows --data "$pairs" --train 900 --test 200 --out "$out/data"
[[ -f "$out/labelled.jsonl" ]] || program kto/unpair --data "$out/data/train.jsonl" --out "$out/labelled.jsonl"
train kto --model "$model" --data "$out/labelled.jsonl" --eval-rows 0 --global-batch 16 --max-steps 12 --lr 2e-5 \
  --dtype bf16 --save-steps 0 --out "$out/run" "${@:2}"
program kto/pair_accuracy --model "$out/run" --reference "$model" --data "$out/data/test.jsonl"
