#!/usr/bin/env bash
# On a CPU: a small GPT learns a text, of which the last 1,000 lines are held out. The baseline is xz, which also
# reads the training lines first.
#   bash launch/experiments/gpt_from_scratch/run.sh TEXT [flags for gpt_from_scratch.py]
source "$(dirname "$0")/../setup.sh"
text="${1:?the first argument is a text file}"

mkdir -p "$out"
head -n -1000 -- "$text" > "$out/train.txt"
tail -n 1000 -- "$text" > "$out/test.txt"
[[ -f "$out/tokenizer/tokenizer.json" ]] || tool train_tokenizer --data "$out/train.txt" --vocab-size 1024 \
  --out "$out/tokenizer"
pack blocks --data "$out/train.txt" --eval-data "$out/test.txt" --seq-len 128 --tokenizer "$out/tokenizer"
train gpt_from_scratch --model "$out/tokenizer" --data "$out/blocks" --width 128 --dropout 0.1 --global-batch 16 \
  --max-steps 1500 --lr 3e-3 --eval-steps 0 --log-steps 10 --out "$out/gpt" "${@:2}"
python "$root/recipes/gpt_from_scratch.py" --out "$out/gpt" --prompt "ROMEO:" --max-new-tokens 80

added=$(($(xz -9e < "$text" | wc -c) - $(xz -9e < "$out/train.txt" | wc -c)))
awk -v added="$added" -v size="$(wc -c < "$out/test.txt")" 'BEGIN { printf "xz: %.3f bits per byte\n", 8 * added / size }'
