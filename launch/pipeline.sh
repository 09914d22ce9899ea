#!/usr/bin/env bash
# From nothing to a small reasoning model, in seven stages. Run again, it goes on where it stopped.
#   bash launch/pipeline.sh tiny               on generated sums, on a CPU
#   DATA=folder bash launch/pipeline.sh full   the published size, on your files
# After the size come the stages to run, if not all, and then flags for every stage. docs/pipeline.md lists DATA's files.
source "$(dirname "$0")/env.sh"
fail() { echo "onepan: error: $1" >&2; exit 2; }
all=(pretrain long reasoning rl mixed dpo distill)
size="${1:-}"
stages=()
shift || true
while (($#)) && [[ "$1" != -* ]]; do stages+=("$1"); shift; done
((${#stages[@]})) || stages=("${all[@]}")
out="${OUT:-runs/pipeline-$size}"

# rates START PEAK [RANKS]: a climb over a tenth of the updates, and then a cosine to a tenth of the start
rates() { awk -v a="$1" -v b="$2" -v w="${3:-1}" 'BEGIN { print "--lr-start", a * w, "--lr", b * w, "--lr-floor", a * w / 10 }'; }
gspo=(--ratio sequence --group-size 8 --updates-per-rollout 4 --clip-low 3e-4 --clip-high 4e-4 --top-p 0.95)
if [[ "$size" == full ]]; then
  data="${DATA:?set DATA to the folder with your files}"
  W=$((NPROC * ${NNODES:-1})) vocabulary=8192 context=512 preset=""
  shared="--engine zero3 --grad-accum 3"
  declare -A flags=(
    [pretrain]="--epochs 1 --batch-size 20 $(rates 1e-4 5e-4 "$W")"
    [long]="--epochs 1 --batch-size 4 $(rates 1e-4 3e-4 "$W")"
    [reasoning]="--epochs 2 --batch-size 4 $(rates 1e-5 5e-5 "$W")"
    [rl]="--epochs 1 --batch-size 1 $(rates 1e-6 5e-6) --offload-params --max-new-tokens 1024"
    [mixed]="--epochs 2 --batch-size 6 $(rates 1e-5 5e-5 "$W")"
    [dpo]="--epochs 2 --batch-size 2 $(rates 1e-6 5e-6)"
    [distill]="--epochs 2 --batch-size 6 $(rates 1e-5 5e-5 "$W")"
  )
elif [[ "$size" == tiny ]]; then
  data="$out/data" vocabulary=300 context=64 preset="tiny-"
  [[ -f "$data/pretrain.jsonl" ]] || program toy_data --task arithmetic --seed "${SEED:-0}" --out "$data"
  shared="--eval-steps 0 --log-steps 5 --balance-coef 0.01"
  declare -A flags=(
    [pretrain]="--epochs 1 --global-batch 16 $(rates 5e-4 3e-3)"
    [long]="--epochs 0.25 --global-batch 4 $(rates 3e-4 1e-3)"
    [reasoning]="--epochs 3 --global-batch 32 $(rates 3e-4 2e-3)"
    [rl]="--epochs 0.1 --global-batch 32 $(rates 2e-5 1e-4) --sample-batch 256 --max-new-tokens 32 --eval-rows 200"
    [mixed]="--epochs 4 --global-batch 32 $(rates 3e-4 2e-3)"
    [dpo]="--epochs 0.2 --global-batch 32 $(rates 1e-5 5e-5) --eval-rows 400"
    [distill]="--epochs 3 --global-batch 32 $(rates 5e-4 3e-3)"
  )
else
  fail "the first argument is tiny or full"
fi

# input STAGE [.eval]: the stage's file or folder in DATA, if there is one
input() { find "$data/" -maxdepth 1 \( -name "$1${2:-}" -o -name "$1${2:-}.*" \) ! -name "$1${2:-}.eval*" | sort | head -n 1; }
for stage in "${stages[@]}"; do
  [[ -v "flags[$stage]" ]] || fail "there is no stage $stage; the stages are ${all[*]}"
  [[ -n "$(input "$stage")" ]] || fail "$data has no $stage file or folder"
done
fresh() { [[ -f "$out/$1/config.json" ]] || tool init_model --preset "$preset$1" --tokenizer "$out/tokenizer" --out "$out/$1"; }

before=""
for stage in "${all[@]}"; do
  if [[ " ${stages[*]} " == *" $stage "* ]]; then
    [[ -z "$before" || -f "$out/$before/DONE" ]] || fail "$stage starts from $before, which has not finished in $out"
    echo "== $stage"
    inputs=(--data "$(input "$stage")")
    [[ -z "$(input "$stage" .eval)" ]] || inputs+=(--eval-data "$(input "$stage" .eval)")
    model="$out/$before" more=()
    case "$stage" in
      pretrain)
        [[ -f "$out/tokenizer/tokenizer.json" ]] || tool train_tokenizer "${inputs[@]:0:2}" --vocab-size "$vocabulary" --out "$out/tokenizer"
        fresh moe
        recipe=cpt_packed model="$out/moe" length=$context ;;
      long) recipe=cpt_packed more=(--yarn-factor 4) length=$((4 * context)) ;;
      reasoning | mixed) recipe=sft ;;
      rl) recipe=grpo more=("${gspo[@]}" --reward math format) ;;
      dpo) recipe=dpo more=(--nll-coef 0.2) ;;
      distill)
        fresh student
        recipe=distill more=(--teacher "$model") model="$out/student" ;;
    esac
    if [[ "$recipe" == cpt_packed ]]; then
      [[ -f "$out/$stage-packed/manifest.json" ]] || tool pack "${inputs[@]}" --tokenizer "$out/tokenizer" --seq-len "$length" --out "$out/$stage-packed"
      inputs=(--data "$out/$stage-packed")
    fi
    read -ra settings <<< "$shared ${flags[$stage]}"
    train "$recipe" --model "$model" "${inputs[@]}" --out "$out/$stage" --schedule cosine --warmup-ratio 0.1 \
      "${settings[@]}" "${more[@]}" "$@"
  fi
  before="$stage"
done

finished=()
for stage in "${all[@]}"; do [[ ! -f "$out/$stage/DONE" ]] || finished+=("$out/$stage"); done
tool report --each "${finished[@]}" --plot "$out/report.png" --figures loss bits_per_byte reward/math reward/format accuracy kl
