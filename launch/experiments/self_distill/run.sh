#!/usr/bin/env bash
# On a CPU: SmolLM2 learns one-step word problems from the same worked answers, by self-distillation and by SFT, each at
# two rates. The better of each is scored on the task, and on instructions and a text that it was not trained on.
#   bash launch/experiments/self_distill/run.sh INSTRUCTIONS TEXT [flags for every run]
source "$(dirname "$0")/../setup.sh"
rows="${1:?the first argument is a file of at least 1,045 instructions}"
text="${2:?the second argument is a text file}"
model="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
problems="$out/problems/chat"

[[ -d "$out/problems" ]] || program one_step_problems --out "$out/problems"
runs=()
for lr in 5e-5 2e-4; do
  both=(--model "$model" --data "$problems/train.jsonl" --eval-rows 0 --global-batch 16 --max-steps 30 --lr "$lr"
    --warmup-ratio 0.1 --dtype bf16 --save-steps 0)
  train self_distill "${both[@]}" --max-new-tokens 48 --out "$out/self-$lr" "${@:3}"
  train sft "${both[@]}" --out "$out/sft-$lr" "${@:3}"
  runs+=("$out/self-$lr" "$out/sft-$lr")
done
greedy=(--template chat --max-new-tokens 128 --dtype bf16)
tool evaluate --models "${runs[@]}" --data "$problems/dev.jsonl" "${greedy[@]}"  # for choosing each method's rate
runs=("$out"/{self,sft}-5e-5)  # the better of each
tool evaluate --models "$model" "${runs[@]}" --data "$problems/test.jsonl" "${greedy[@]}"

[[ -d "$out/instructions" ]] || program split_rows --data "$rows" --train 935 --test 110 --out "$out/instructions"
program self_distill/drift --start "$model" --models "$model" "${runs[@]}" --data "$out/instructions/test.jsonl"
tail -n 1000 -- "$text" > "$out/text.txt"
head -n 100 -- "$text" > "$out/unused.txt"  # a packed folder needs a training split
pack blocks --data "$out/unused.txt" --eval-data "$out/text.txt" --seq-len 256 --tokenizer "$model"
for name in "$model" "${runs[@]}"; do
  train cpt_packed --model "$name" --data "$out/blocks" --eval-only --dtype bf16 --out "$out/text/$(basename "$name")"
done
tool report --each "$out"/text/* --plot "" --figures bits_per_byte
