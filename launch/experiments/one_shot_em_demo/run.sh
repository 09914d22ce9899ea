#!/usr/bin/env bash
# On a CPU: entropy minimisation of two small models that get about half of two-digit sums right, with three seeds.
# The control is each model, untrained, at lower temperatures. Further arguments go to every training run.
source "$(dirname "$0")/../setup.sh"
data="$out/data"

# `reasoning` has learned to drop the carry at times. `unsure` has seen only right answers, but too few of them.
OUT="$out" bash "$root/launch/pipeline.sh" tiny pretrain long reasoning "$@"
train sft --model "$out/long" --data "$data/rl.jsonl" --eval-rows 0 --global-batch 32 --lr 1e-3 --max-steps 900 \
  --schedule constant --warmup-ratio 0 --log-steps 50 --save-steps 0 --out "$out/unsure" "$@"

for start in unsure reasoning; do
  for seed in 0 1 2; do
    run="$out/$start-seed$seed"
    [[ -f "$run.jsonl" ]] || tool select_prompts --model "$out/$start" --data "$data/rl.jsonl" --limit 200 \
      --max-new-tokens 32 --seed "$seed" --out "$run.jsonl"
    # The published repetition penalty is left out, since the digits of a sum repeat those of its question.
    train one_shot_em --model "$out/$start" --data "$run.jsonl" --eval-data "$data/rl.eval.jsonl" --eval-rows 200 \
      --eval-samples 8 --eval-steps 1 --max-steps 10 --save-steps 0 --repetition-penalty 1 --top-p 1 \
      --max-new-tokens 32 --sample-batch 512 --seed "$seed" --out "$run" "$@"
  done
done
tool report --each "$out"/{unsure,reasoning}-seed{0,1,2} --plot "$out/report.png" --figures loss avg@8 pass@8 greedy_accuracy
for temperature in 0.25 0.1; do
  echo "Untrained, at temperature $temperature:"
  tool evaluate --models "$out"/{unsure,reasoning} --data "$data/rl.eval.jsonl" --template chat --k 8 \
    --max-new-tokens 32 --sample-batch 512 --temperature "$temperature"
done
