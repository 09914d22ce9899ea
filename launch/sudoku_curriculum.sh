#!/usr/bin/env bash
# SFT and then GRPO at stages 1, 2 and 3, with one adapter. A phase ends when held-out precision and recall reach
# THRESHOLD, or after its SFT_STEPS or GRPO_STEPS. Run again, it goes on where it stopped.
#   bash launch/sudoku_curriculum.sh TRAIN_PUZZLES EVAL_PUZZLES [flags for every phase]
source "$(dirname "$0")/env.sh"
puzzles="${1:?the first argument is a file of puzzles to train on}"
held_out="${2:?the second argument is a file of puzzles to evaluate on}"
out="${OUT:-runs/sudoku_curriculum}"
model="${MODEL:-Qwen/Qwen2.5-1.5B-Instruct}"
bar="${THRESHOLD:-0.98}"
read -ra sft_flags <<< "${SFT_FLAGS:-}"
read -ra grpo_flags <<< "${GRPO_FLAGS:-}"
scratchpad=()
[[ "${SCRATCHPAD:-0}" == 0 ]] || scratchpad=(--scratchpad)
phases=()

write_cells() {
  [[ -f "$out/cells$1.jsonl" ]] || tool sudoku cells --data "$puzzles" --exclude "$held_out" --stage "$1" \
    "${scratchpad[@]}" --out "$out/cells$1.jsonl"
}

for stage in ${STAGES:-1 2 3}; do
  question=(--stage "$stage" "${scratchpad[@]}")
  train sft_lora_sudoku --model "$model" --data "$puzzles" --eval-data "$held_out" "${question[@]}" \
    --out "$out/sft$stage" --max-steps "${SFT_STEPS:-5000}" \
    --eval-value-precision-stop "$bar" --eval-value-recall-stop "$bar" "${sft_flags[@]}" "${@:3}"
  cells="$out/cells$stage"
  first="$stage"
  [[ "${SCRATCHPAD:-0}" == 0 ]] || first=1  # a scratchpad rests on the earlier stages, so they are rehearsed
  sources=()
  for asked in $(seq "$first" "$stage"); do
    write_cells "$asked"
    sources+=("$out/cells$asked.jsonl")
  done
  [[ -f "$cells.eval.jsonl" ]] || tool sudoku cells --data "$held_out" --limit 100 "${question[@]}" --out "$cells.eval.jsonl"
  train grpo --model "$out/sft$stage" --data "${sources[@]}" --eval-data "$cells.eval.jsonl" --eval-rows 0 \
    --reward "$root/data_tools/sudoku.py:reward" --max-new-tokens 32 --lr 2e-5 --max-idle-rollouts 0 \
    --out "$out/grpo$stage" \
    --max-steps "${GRPO_STEPS:-1000}" --stop-at "value_precision=$bar" "value_recall=$bar" "${grpo_flags[@]}" "${@:3}"
  model="$out/grpo$stage"
  phases+=("$out/sft$stage" "$model")
done
tool report --each "${phases[@]}" --plot "$out/report.png" --figures exact_set_match_rate value_precision value_recall
