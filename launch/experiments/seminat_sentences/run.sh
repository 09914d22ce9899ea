#!/usr/bin/env bash
# On a CPU: a semi-autoregressive model and its baseline learn a task in which each prompt has thousands of right answers.
# Both are sampled at temperature 1. Further arguments go to both runs.
source "$(dirname "$0")/../setup.sh"
held_out="$out/data/${SPLIT:-eval}.jsonl"

[[ -f "$out/data/train.jsonl" ]] || program toy_data --task sentences --out "$out/data"
small_model 400 "$out/tokenizer"
both=(--model "$out/fresh" --data "$out/data/train.jsonl" --eval-data "$held_out" --global-batch 16 --lr 2e-3
  --warmup-ratio 0.05 --betas 0.9 0.95 --weight-decay 0.1 --eval-steps 0 --log-steps 10 --max-steps 3000 --save-steps 0)
train seminat_fsdp "${both[@]}" --engine ddp --chunk-size-limit 6 --decoder-layers 1 --decoder-window 32 \
  --out "$out/seminat" "$@"
train sft "${both[@]}" --out "$out/baseline" "$@"
compare=(program seminat_decoding --model "$out/seminat" --baseline "$out/baseline" --data "$held_out" --sentences
  --temperature 1 --show 1)
"${compare[@]}" --confidence 0 0.9 --passes 1 6 --limit 500 --batches 100
"${compare[@]}" --limit 50 --batches 1
