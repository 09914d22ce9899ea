#!/usr/bin/env bash
# On a CPU: SmolVLM learns to count shapes by colour, with SFT and then GRPO. Blank pictures are the control.
#   bash launch/experiments/counting/run.sh [flags for both recipes]
source "$(dirname "$0")/../setup.sh"
model="${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}"
seeing=(--max-image-size 512 --dtype bf16)
shared=("${seeing[@]}" --eval-data "$out/data/dev.jsonl" --eval-rows 0 --eval-steps 20 --save-steps 0)

[[ -f "$out/data/blank.jsonl" ]] || program counting/shapes --out "$out/data"
train sft --model "$model" --data "$out/data/sft.jsonl" "${shared[@]}" --global-batch 16 --max-steps 16 --lr 1e-4 \
  --warmup-ratio 0.25 --out "$out/sft" "$@"
train grpo --model "$out/sft" --data "$out/data/rl.jsonl" "${shared[@]}" --reward math --max-new-tokens 6 \
  --global-batch 32 --epochs 3 --lr 1e-5 --schedule cosine --out "$out/grpo" "$@"
for split in test blank; do
  tool evaluate --models "$model" "$out/sft" "$out/grpo" --data "$out/data/$split.jsonl" "${seeing[@]}" \
    --max-new-tokens 12
done
