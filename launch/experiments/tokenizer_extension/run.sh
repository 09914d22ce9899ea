#!/usr/bin/env bash
# On a CPU: SmolLM2 learns Persian with its own tokenizer, and with tokens added for Persian, in as many updates.
# The text is in Debian's package debian-handbook; HTML is its folder of translations. Arguments go to both runs.
source "$(dirname "$0")/../setup.sh"
model="${MODEL:-HuggingFaceTB/SmolLM2-135M}"
text="$out/text"
held_out="$text/${SPLIT:-test}.jsonl"

[[ -f "$text/train.jsonl" ]] || program tokenizer_extension/handbook_text --language "${LANGUAGE_FOLDER:-fa-IR}" \
  --html "${HTML:-/usr/share/doc/debian-handbook/html}" --out "$text"
[[ -f "$out/tokenizer/tokenizer.json" ]] || tool train_tokenizer --data "$text/train.jsonl" --extend "$model" \
  --vocab-size "${VOCAB_SIZE:-49280}" --out "$out/tokenizer"
[[ -f "$out/swapped/config.json" ]] || tool swap_tokenizer --model "$model" --tokenizer "$out/tokenizer" --out "$out/swapped"

declare -A models=([swapped]="$out/swapped" [original]="$model")
for name in swapped original; do
  packing=(--tokenizer "${models[$name]}" --seq-len 256)
  pack "$name-packed" --data "$text/train.jsonl" --eval-data "$held_out" "${packing[@]}"
  pack "$name-english" --data "$text/english.jsonl" --eval-fraction 0 "${packing[@]}"
  train cpt_packed --model "${models[$name]}" --data "$out/$name-packed" --eval-data "$out/$name"-{packed,english} \
    --global-batch 2 --max-steps 500 --lr 3e-4 --warmup-ratio 0.05 --betas 0.9 0.95 --eval-steps 0 --save-steps 0 \
    --out "$out/$name-trained" "$@"
done
tool report --each "$out"/{swapped,original}-trained --plot "$out/report.png" \
  --figures {swapped,original}-{packed,english}/bits_per_byte
program tokenizer_extension/bytes_per_second --models "$out"/{original,swapped}-trained --data "$held_out"
