#!/usr/bin/env bash
# On a CPU: the whole curriculum on 4x4 puzzles, with and without the scratchpad, and a control that trains stage 3 alone.
# The runs watch dev.txt, and the tables come from other puzzles. Further arguments go to every phase.
source "$(dirname "$0")/../setup.sh"
model="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
data="$out/data"

puzzles() { [[ -f "$data/$1.txt" ]] || tool sudoku make --size 4 --empties 11 --out "$data/$1.txt" "${@:2}"; }
puzzles dev --count 100 --seed 1
puzzles test --count 100 --seed 2 --exclude "$data/dev.txt"
puzzles unique --count 100 --seed 3 --unique --exclude "$data/dev.txt"
puzzles train --count 4000 --exclude "$data"/{dev,test,unique}.txt

sft=(--global-batch 1 --lr 1e-3 --schedule linear --warmup-ratio 0.02 --lora-dropout 0 --max-completion-length 16
  --eval-rows 20 --eval-steps 200)
every=(--min-steps-before-stop 9999 "$@")  # no phase ends early, so that all get the same updates
export SFT_FLAGS="${sft[*]}" GRPO_FLAGS="--global-batch 8 --max-new-tokens 16 --eval-rows 110" GRPO_STEPS=30

# phases FOLDER MODEL STAGE SFT_STEPS
phases() {
  OUT="$out/$1" MODEL="$2" STAGES="$3" SFT_STEPS="$4" \
    bash "$root/launch/sudoku_curriculum.sh" "$data/train.txt" "$data/dev.txt" "${every[@]}"
}
phases first "$model" 1 800
SCRATCHPAD=1 phases scratchpad "$out/first/grpo1" 2 800
# At 1e-3, stage 3 spoils the earlier stages, on which its scratchpad rests.
SFT_FLAGS+=" --lr 3e-4" SCRATCHPAD=1 phases scratchpad "$out/scratchpad/grpo2" 3 400
phases plain "$out/first/grpo1" 2 800
phases plain "$out/plain/grpo2" 3 400
train sft_lora_sudoku --model "$model" --data "$data/train.txt" --eval-data "$data/dev.txt" --stage 3 \
  --max-steps $((800 + 800 + 400 + 3 * GRPO_STEPS)) --out "$out/control" "${sft[@]}" "${every[@]}"

tool sudoku evaluate --models "$out"/first/{sft1,grpo1} "$out"/{scratchpad,plain}/{sft2,grpo2,sft3,grpo3} \
  "$out/control" --data "$data/test.txt"
for run in first/grpo1 scratchpad/sft3 scratchpad/grpo3 plain/grpo3; do
  tool sudoku solve --model "$out/$run" --data "$data/unique.txt" --show 1
done
