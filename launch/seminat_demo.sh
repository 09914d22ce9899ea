#!/usr/bin/env bash
# On a CPU: a semi-autoregressive model and its autoregressive twin learn to write six-digit numbers in words.
source "$(dirname "$0")/env.sh"
out="${OUT:-runs/seminat_demo}"

[[ -f "$out/data/train.jsonl" ]] || tool toy_data --task numbers --seed "${SEED:-0}" --out "$out/data"
[[ -f "$out/bytes/tokenizer.json" ]] || tool train_tokenizer --data "$out/data/text.jsonl" --vocab-size 266 --out "$out/bytes"
[[ -f "$out/fresh/config.json" ]] || tool init_model --preset tiny-student --layers 4 --width 128 --mlp 384 \
  --rope-theta 10000 --tokenizer "$out/bytes" --out "$out/fresh"
both=(--model "$out/fresh" --data "$out/data/train.jsonl" --eval-data "$out/data/eval.jsonl" --eval-rows 500
  --global-batch 32 --lr 1e-3 --warmup-ratio 0.05 --betas 0.9 0.95 --weight-decay 0.1 --eval-steps 0 --log-steps 10
  --max-steps 1200 --save-steps 0)
train seminat_fsdp "${both[@]}" --chunk-size-limit 8 --decoder-layers 3 --out "$out/seminat" "$@"
train sft "${both[@]}" --out "$out/twin" "$@"
python "$root/benchmarks/seminat.py" --model "$out/seminat" --twin "$out/twin" --data "$out/data/eval.jsonl"
