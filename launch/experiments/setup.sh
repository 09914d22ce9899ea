# shellcheck shell=bash
# Sourced by each experiment's run.sh. It sources env.sh, and sets `out` to OUT, or to runs/ and the experiment's name.
# shellcheck source=launch/env.sh
source "$(dirname "${BASH_SOURCE[0]}")/../env.sh"
out="${OUT:-runs/$(basename "$(cd "$(dirname "$0")" && pwd)")}"

# small_model VOCAB_SIZE TOKENIZER: a tokenizer trained on $out/data/text.jsonl, and four random layers in $out/fresh
small_model() {
  [[ -f "$2/tokenizer.json" ]] || tool train_tokenizer --data "$out/data/text.jsonl" --vocab-size "$1" --out "$2"
  [[ -f "$out/fresh/config.json" ]] || tool init_model --preset tiny-student --layers 4 --width 128 --mlp 384 \
    --rope-theta 10000 --tokenizer "$2" --out "$out/fresh"
}

# pack NAME FLAGS...: packs text into $out/NAME, unless that is done
pack() { [[ -f "$out/$1/manifest.json" ]] || tool pack "${@:2}" --out "$out/$1"; }
