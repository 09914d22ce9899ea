#!/usr/bin/env bash
# How much of a base model's skill do the prompt's format and the temperature hide? On the dev problems, for run.sh.
source "$(dirname "$0")/../setup.sh"

[[ -d "$out/data" ]] || program one_step_problems --out "$out/data"
for format in answer sentence; do
  for setting in "dev 1" "dev 0.5" "dev 0.25" "dev 0" "dev-4-shot 0"; do
    read -r split temperature <<< "$setting"
    echo "$format, $split, at temperature $temperature:"
    tool evaluate --models "${MODEL:-HuggingFaceTB/SmolLM2-360M}" --data "$out/data/$format/$split.jsonl" \
      --temperature "$temperature" --stop-strings $'\n' --max-new-tokens 24 --dtype bf16
  done
done
