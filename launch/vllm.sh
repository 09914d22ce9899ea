#!/usr/bin/env bash
# GRPO with a vLLM server on some of this machine's GPUs, and the trainer on the others. Arguments go to grpo.py.
#   MODEL=Qwen/Qwen3-8B SERVER_GPUS=0,1 TRAINER_GPUS=2,3,4,5,6,7 launch/vllm.sh --data rl.jsonl --out runs/rl
# VLLM names the program, which may have an environment of its own, and VLLM_FLAGS are added to its flags.
export CUDA_VISIBLE_DEVICES="${TRAINER_GPUS?set TRAINER_GPUS, such as 1,2,3}"
source "$(dirname "$0")/env.sh"
model="${MODEL:?set MODEL to a hub name or folder}"
port="${PORT:-8000}"
IFS=, read -ra server_gpus <<< "${SERVER_GPUS:-0}"
read -ra extra <<< "${VLLM_FLAGS:-}"

# These switches let whoever reaches the port replace the weights, so it listens on this machine alone.
CUDA_VISIBLE_DEVICES="${SERVER_GPUS:-0}" VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 \
  "${VLLM:-vllm}" serve "$model" --host 127.0.0.1 --port "$port" --tensor-parallel-size "${#server_gpus[@]}" \
  --logprobs-mode processed_logprobs --enable-lora --max-loras 4 --max-lora-rank 64 "${extra[@]}" &
server=$!
trap 'kill "$server" 2> /dev/null || true' EXIT

train grpo --model "$model" --sampler-url "http://127.0.0.1:$port" "$@"
