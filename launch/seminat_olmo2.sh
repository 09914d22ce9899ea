#!/usr/bin/env bash
# The published setting: OLMo-2-1B, fully sharded, bf16, chunks of up to 4 tokens, cosine with warm-up.
#   bash launch/seminat_olmo2.sh --data chats.jsonl
source "$(dirname "$0")/env.sh"
train seminat_fsdp --model allenai/OLMo-2-0425-1B --chat-template plain --out runs/seminat --engine fsdp --dtype bf16 \
  --chunk-size-limit 4 --schedule cosine --warmup-ratio 0.03 --gradient-checkpointing "$@"
