#!/usr/bin/env bash
# The published setting: Qwen3-0.6B, about 1B tokens in blocks of 8192. Later flags override these.
#   bash launch/cpt_packed.sh --data packed [--model swapped]
source "$(dirname "$0")/env.sh"
train cpt_packed --model Qwen/Qwen3-0.6B --out runs/cpt_packed --batch-size 2 --grad-accum 4 --lr 2e-5 \
  --weight-decay 0.1 --warmup-ratio 0.03 --schedule cosine --max-grad-norm 1 --gradient-checkpointing "$@"
