#!/usr/bin/env bash
# On a CPU: SmolLM2 learns to follow instructions, and is then converted to chunks of up to 4 tokens, and of up to 2.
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
for limit in 4 2; do
  train seminat_fsdp --model "$out/baseline" --data "$real" "$out/samples.jsonl" --weights 1 1 "${every[@]}" --engine ddp \
    --chunk-size-limit "$limit" --decoder attention --no-chunk-prompts --cut-rate 0.15 --reveal-rate 0.5 \
    --max-steps $((80 * limit)) --lora-r 32 --lr 5e-4 --new-parts-lr 1e-3 --warmup-ratio 0.05 \
    --out "$out/chunks-of-$limit" "${@:2}"
done
# For comparison: the recipe's default decoder and chunks, on the real rows.
train seminat_fsdp --model "$model" --chat-template plain --data "$real" "${every[@]}" --engine ddp --max-steps 66 \
  --lr 2e-4 --new-parts-lr 1e-3 --warmup-ratio 0.1 --out "$out/defaults" "${@:2}"
tool report "$out"/{baseline,defaults,chunks-of-4,chunks-of-2} --plot "" --figures loss nll_bound nll_bound_in_order

for limit in 4 2; do
  compare=(program seminat_decoding --model "$out/chunks-of-$limit" --baseline "$out/baseline" --data "$held_out"
    --max-new-tokens 32 --dtype bf16)
  "${compare[@]}" --confidence 0 0.5 0.9 1 --passes 1 "$limit" --limit 110 --batches 110 --show 0 \
    --plot "$out/chunks-of-$limit.png"
  "${compare[@]}" --confidence 0.9 --passes 1 "$limit" --limit 10 --batches 1 --show 10
done
