#!/usr/bin/env bash
# GRPO with a vLLM server on this machine. Arguments go to grpo.py. By default the server and the trainer share GPU 0.
#   MODEL=Qwen/Qwen3-8B SERVER_GPUS=0,1 TRAINER_GPUS=2,3,4,5,6,7 launch/vllm.sh --data rl.jsonl --out runs/rl
# VLLM names the program, which may have an environment of its own, and VLLM_FLAGS are added to its flags.
# SERVER_SHARE is the server's share of the memory of a GPU that the trainer has too.
export CUDA_VISIBLE_DEVICES="${TRAINER_GPUS-0}"
source "$(dirname "$0")/env.sh"
model="${MODEL:?set MODEL to a hub name or folder}"
port="${PORT:-8000}"
IFS=, read -ra server_gpus <<< "${SERVER_GPUS:-0}"
read -ra extra <<< "${VLLM_FLAGS:-}"
sharing=()
for gpu in "${server_gpus[@]}"; do
  if [[ ",$CUDA_VISIBLE_DEVICES," == *",$gpu,"* ]]; then sharing=(--gpu-memory-utilization "${SERVER_SHARE:-0.3}"); fi
done

# These switches let whoever reaches the port replace the weights, so it listens on this machine alone.
CUDA_VISIBLE_DEVICES="${SERVER_GPUS:-0}" VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 \
  "${VLLM:-vllm}" serve "$model" --host 127.0.0.1 --port "$port" --tensor-parallel-size "${#server_gpus[@]}" \
  --logprobs-mode processed_logprobs --enable-lora --max-loras 4 --max-lora-rank 64 "${sharing[@]}" "${extra[@]}" &
server=$!
trap 'kill "$server" 2> /dev/null || true' EXIT

# vLLM sizes its cache by the memory in use while it starts, so a trainer on its GPU waits until it listens.
while ((${#sharing[@]})) && ! (: < "/dev/tcp/127.0.0.1/$port") 2> /dev/null; do
  kill -0 "$server" 2> /dev/null || { echo "error: the vLLM server ended before it was ready" >&2; exit 1; }
  sleep 1
done
train grpo --model "$model" --sampler-url "http://127.0.0.1:$port" "$@"
