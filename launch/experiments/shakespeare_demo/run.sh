#!/usr/bin/env bash
# On a CPU: SmolLM2 goes on with a text, of which the last 1,000 lines are held out. Then each way of swapping in
# GPT-2's tokenizer is scored on those lines, untrained.
#   bash launch/experiments/shakespeare_demo/run.sh TEXT [flags for cpt_packed.py]
source "$(dirname "$0")/../setup.sh"
text="${1:?the first argument is a text file}"
model="${MODEL:-HuggingFaceTB/SmolLM2-135M}"
donor="${DONOR:-openai-community/gpt2}"

mkdir -p "$out"
head -n -1000 -- "$text" > "$out/train.txt"
tail -n 1000 -- "$text" > "$out/test.txt"
blocks=(--data "$out/train.txt" --eval-data "$out/test.txt" --seq-len 256)

pack own-blocks "${blocks[@]}" --tokenizer "$model"
train cpt_packed --model "$model" --data "$out/own-blocks" --global-batch 4 --max-steps 60 --lr 2e-4 --eval-steps 0 \
  --save-steps 0 --dtype bf16 --out "$out/trained" "${@:2}"

for method in random mean omp; do
  search=()
  [[ "$method" != omp ]] || search=(--donor "$donor" --search-dtype bf16)
  [[ -f "$out/$method/config.json" ]] || tool swap_tokenizer --model "$model" --tokenizer "$donor" --method "$method" \
    "${search[@]}" --out "$out/$method"
  pack new-blocks "${blocks[@]}" --tokenizer "$out/$method"
  train cpt_packed --model "$out/$method" --data "$out/new-blocks" --eval-only --dtype bf16 \
    --out "$out/$method-scored" "${@:2}"
done
tool report --each "$out/trained" "$out"/{random,mean,omp}-scored --plot "" --figures bits_per_byte
