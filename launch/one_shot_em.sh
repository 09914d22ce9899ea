#!/usr/bin/env bash
# The published setting: Qwen2.5-Math-7B under ZeRO-2 with offload. The best model is reported near step 10.
#   bash launch/one_shot_em.sh --data pi1_r128.parquet
source "$(dirname "$0")/env.sh"
train one_shot_em --model Qwen/Qwen2.5-Math-7B --out runs/one_shot_em --engine zero2 --offload --temperature 0.5 \
  --sample-temp 0.5 --top-p 0.95 --repetition-penalty 1.15 --max-new-tokens 512 --global-batch 64 --lr 2e-5 \
  --schedule constant --max-steps 20 --save-steps 5 --micro-batch-size auto "$@"
