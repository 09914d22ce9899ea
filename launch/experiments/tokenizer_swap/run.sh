#!/usr/bin/env bash
# Swap a model's tokenizer, pack, train, and compare its bits per byte with the original's, trained as long.
#   bash launch/experiments/tokenizer_swap/run.sh MODEL TOKENIZER TRAIN_TEXT EVAL_TEXT [flags for cpt_packed.py]
# Both models are scored on EVAL_TEXT, because blocks held out by two tokenizers would not hold the same text.
source "$(dirname "$0")/../setup.sh"
(($# >= 4)) || { echo "usage: $0 MODEL TOKENIZER TRAIN_TEXT EVAL_TEXT [flags for cpt_packed.py]" >&2; exit 2; }

[[ -f "$out/swapped/config.json" ]] || tool swap_tokenizer --model "$1" --tokenizer "$2" --method "${METHOD:-mean}" \
  --out "$out/swapped"
declare -A models=([swapped]="$out/swapped" [original]="$1")
for name in swapped original; do
  pack "$name-packed" --data "$3" --eval-data "$4" --tokenizer "${models[$name]}" --seq-len "${SEQ_LEN:-2048}"
  train cpt_packed --model "${models[$name]}" --data "$out/$name-packed" --out "$out/$name-trained" \
    --embeddings-only-steps "${EMBEDDING_STEPS:-100}" "${@:5}"
done
shopt -s nullglob
tool report --each "$out"/{swapped,original}-trained/{embedding[s],} --plot "$out/report.png" --figures bits_per_byte
