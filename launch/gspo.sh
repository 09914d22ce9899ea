#!/usr/bin/env bash
# The published GSPO setting.
#   bash launch/gspo.sh --model runs/sft --data problems.jsonl --reward math format
source "$(dirname "$0")/env.sh"
train grpo --out runs/gspo --ratio sequence --group-size 8 --updates-per-rollout 4 --clip-low 3e-4 --clip-high 4e-4 \
  --beta 0 --temperature 1 --top-p 0.95 --max-new-tokens 1024 "$@"
