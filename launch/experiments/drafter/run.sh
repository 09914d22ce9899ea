#!/usr/bin/env bash
# On a CPU: a drafter for SmolLM2 learns on maths problems and instructions, and is timed on others of both kinds.
#   bash launch/experiments/drafter/run.sh GSM8K_FOLDER INSTRUCTIONS [flags for drafter.py]
source "$(dirname "$0")/../setup.sh"
problems="${1:?the first argument is a folder with train.jsonl and test.jsonl}"
rows="${2:?the second argument is a file of at least 1,045 instructions}"

[[ -f "$out/data/train.jsonl" ]] || program split_rows --data "$rows" --train 935 --test 110 --out "$out/data"
train drafter --model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --data "$problems/train.jsonl" \
  "$out/data/train.jsonl" --weights 2 1 --eval-rows 32 --eval-steps 100 --global-batch 4 --max-steps 448 \
  --max-new-tokens 160 --sample-batch 64 --dtype bf16 --out "$out/run" "${@:3}"
program drafter/decoding --model "$out/run" --data "$problems/test.jsonl" --limit 20
program drafter/decoding --model "$out/run" --data "$out/data/test.jsonl" --limit 30
