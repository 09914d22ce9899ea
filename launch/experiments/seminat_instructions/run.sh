#!/usr/bin/env bash
# On a CPU: SmolLM2 learns to follow instructions, and is then converted to chunks of up to 4 tokens.
#   bash launch/experiments/seminat_instructions/run.sh INSTRUCTIONS [flags for every run]
source "$(dirname "$0")/../setup.sh"
rows="${1:?the first argument is a file of at least 1,045 instructions}"
model="${MODEL:-HuggingFaceTB/SmolLM2-135M}"
real="$out/data/train.jsonl"
held_out="$out/data/${SPLIT:-test}.jsonl"

[[ -f "$real" ]] || program split_rows --data "$rows" --train 935 --test 110 --out "$out/data"
every=(--eval-data "$held_out" --global-batch 32 --betas 0.9 0.95 --eval-steps 0 --save-steps 0 --dtype bf16)
train sft --model "$model" --chat-template plain --data "$real" "${every[@]}" \
  --max-steps 29 --lr 2e-4 --warmup-ratio 0.1 --out "$out/baseline" "${@:2}"

# The new parts soon know so few rows by heart, so half of the examples are the baseline's own samples, four to a prompt.
[[ -f "$out/samples.jsonl" ]] || tool generate --model "$out/baseline" --data "$real" "$real" "$real" "$real" \
  --temperature 1 --max-new-tokens 64 --sample-batch 256 --dtype bf16 --out "$out/samples.jsonl"
train seminat_fsdp --model "$out/baseline" --data "$real" "$out/samples.jsonl" --weights 1 1 "${every[@]}" --engine ddp \
  --max-steps 320 --lora-r 32 --lr 5e-4 --new-parts-lr 1e-3 --warmup-ratio 0.05 --out "$out/chunks-of-4" "${@:2}"
tool report --each "$out"/{baseline,chunks-of-4} --plot "" --figures loss nll_bound nll_bound_in_order

compare=(program seminat_decoding --model "$out/chunks-of-4" --baseline "$out/baseline" --data "$held_out"
  --max-new-tokens 32 --dtype bf16)
"${compare[@]}" --limit 110 --batches 110 --show 0
"${compare[@]}" --limit 10 --batches 1 --show 10
