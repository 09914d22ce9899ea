#!/usr/bin/env bash
# The published setting for one stage: LoRA r 16 on Qwen2.5-Instruct, until precision and recall reach 0.98.
#   bash launch/sft_lora_sudoku.sh --data puzzles.txt [--stage 2 --init-adapter-dir runs/sudoku --out runs/sudoku2]
source "$(dirname "$0")/env.sh"
train sft_lora_sudoku --model Qwen/Qwen2.5-1.5B-Instruct --out runs/sudoku --lora-r 16 --lora-alpha 32 \
  --lora-dropout 0.05 --lr 2e-4 --schedule constant --batch-size 1 --grad-accum 8 \
  --eval-value-precision-stop 0.98 --eval-value-recall-stop 0.98 "$@"
