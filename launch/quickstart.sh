#!/usr/bin/env bash
# Installs, packs Python's own help text, continues SmolLM2-135M on it, and shows bits per byte before and after.
set -euo pipefail
source "$(dirname "$0")/install.sh"
source "$(dirname "$0")/env.sh"
out="${OUT:-runs/quickstart}"
model="${MODEL:-HuggingFaceTB/SmolLM2-135M}"

mkdir -p "$out"
if [[ ! -f "$out/packed/manifest.json" ]]; then
  PYTHONUTF8=1 python -c 'from pydoc_data.topics import topics; print(*dict.fromkeys(topics.values()))' > "$out/help.txt"
  tool pack --data "$out/help.txt" --tokenizer "$model" --seq-len 256 --eval-fraction 0.03 --out "$out/packed"
fi
train cpt_packed --model "$model" --data "$out/packed" --out "$out/model" --global-batch 4 --max-steps 20 --lr 2e-4 "$@"
tool report "$out/model" --plot "$out/report.png" --figures bits_per_byte
