#!/usr/bin/env bash
# On a CPU: entropy minimisation of a base model on one-step word problems, with three seeds. The control is the
# untrained model at the same temperatures. SPLIT=dev scores the dev problems. Further arguments go to every run.
source "$(dirname "$0")/../setup.sh"
model="${MODEL:-HuggingFaceTB/SmolLM2-360M}"
data="$out/data/answer"
one_line=(--stop-strings $'\n' --max-new-tokens 24 --dtype bf16)  # a base model would go on to another question

[[ -d "$out/data" ]] || program one_step_problems --out "$out/data"
runs=()
for seed in 0 1 2; do
  runs+=("$out/seed$seed")
  [[ -f "$out/prompt$seed.jsonl" ]] || tool select_prompts --model "$model" --data "$data/train.jsonl" --limit 24 \
    --seed "$seed" "${one_line[@]}" --out "$out/prompt$seed.jsonl"
  # The published repetition penalty is left out, since an answer repeats its question's digits and its line break.
  train one_shot_em --model "$model" --data "$out/prompt$seed.jsonl" --eval-rows 0 --max-steps 10 --save-steps 0 \
    --repetition-penalty 1 --seed "$seed" "${one_line[@]}" --out "$out/seed$seed" "$@"
done
for temperature in 0.5 0; do
  echo "At temperature $temperature:"
  tool evaluate --models "$model" "${runs[@]}" --data "$data/${SPLIT:-test}.jsonl" --temperature "$temperature" \
    "${one_line[@]}"
done
