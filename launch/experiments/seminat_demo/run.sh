#!/usr/bin/env bash
# On a CPU: a semi-autoregressive model and its autoregressive baseline learn to write six-digit numbers in words.
source "$(dirname "$0")/../setup.sh"

[[ -f "$out/data/train.jsonl" ]] || program toy_data --task numbers --seed "${SEED:-0}" --out "$out/data"
small_model 266 "$out/bytes"
both=(--model "$out/fresh" --data "$out/data/train.jsonl" --eval-data "$out/data/eval.jsonl" --eval-rows 500
  --global-batch 32 --lr 1e-3 --warmup-ratio 0.05 --betas 0.9 0.95 --weight-decay 0.1 --eval-steps 0 --log-steps 10
  --max-steps 1200 --save-steps 0)
train seminat_fsdp "${both[@]}" --chunk-size-limit 12 --decoder-layers 1 --decoder-window 16 \
  --out "$out/seminat" "$@"
train sft "${both[@]}" --out "$out/baseline" "$@"
program seminat_decoding --model "$out/seminat" --baseline "$out/baseline" --data "$out/data/eval.jsonl"
