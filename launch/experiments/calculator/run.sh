#!/usr/bin/env bash
# On a CPU: SmolLM2 learns to solve word problems with a calculator, from a few examples and then from rewards.
# It runs two seeds, and a control with shuffled rewards. Further arguments go to grpo.py.
source "$(dirname "$0")/../setup.sh"
data="$out/data"
held_out="$data/${SPLIT:-eval}.jsonl"

[[ -f "$data/eval.jsonl" ]] || program toy_data --task words --out "$data"
train sft --model HuggingFaceTB/SmolLM2-135M-Instruct --chat-template chatml --data "$data/sft.jsonl" --eval-rows 0 \
  --global-batch 4 --lr 1e-4 --max-steps 7 --save-steps 0 --out "$out/warm"
rl=(--model "$out/warm" --data "$data/rl.jsonl" --eval-data "$held_out" --eval-rows 200 --tools calculator
  --max-turns 3 --max-new-tokens 96 --global-batch 8 --group-size 8 --lr 2e-5 --max-steps 20 --eval-steps 10
  --save-steps 10 --keep 1)
train grpo "${rl[@]}" --reward exact --seed 0 --out "$out/seed-0" "$@"
train grpo "${rl[@]}" --reward exact --seed 1 --out "$out/seed-1" "$@"
train grpo "${rl[@]}" --reward "$root/launch/experiments/calculator/shuffled_reward.py:shuffled" --seed 0 \
  --out "$out/control" "$@"
tool report --each --plot "$out/curves.png" "$out"/{seed-0,seed-1,control} --figures reward
