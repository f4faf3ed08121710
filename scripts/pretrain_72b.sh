#!/usr/bin/env bash
# Pre-trains Qwen2.5-72B at TP 8 x PP 4, with DP over any further GPUs. Run it once on every node:
#   DATA=corpus.jsonl NNODES=4 NODE_RANK=0 MASTER_ADDR=node0 bash scripts/pretrain_72b.sh [key=value]...
#   DATA=corpus.jsonl srun --nodes 4 --ntasks-per-node 1 --gpus-per-node 8 bash scripts/pretrain_72b.sh
# SMOKE=1 trains a shrunken model at 2 x 2 x 2 on the CPU, offline. docs/launching.md lists every variable.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

fail() {
  printf '%s\n' "pretrain_72b.sh: $1" "${@:2}" >&2
  exit 1
}

require_numbers() {
  for name; do
    [[ ${!name} =~ ^[1-9][0-9]*$ ]] || fail "$name is \`${!name}\`. Set it to a whole number, 1 or more."
  done
}

NNODES=${NNODES:-${SLURM_NNODES:-1}}
NODE_RANK=${NODE_RANK:-${SLURM_NODEID:-}}
if [ -z "${MASTER_ADDR:-}" ] && [ -n "${SLURM_JOB_NODELIST:-}" ]; then
  MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
fi
require_numbers NNODES

if [ "${SMOKE:-0}" = 1 ]; then
  : "${TP:=2}" "${PP:=2}" "${NPROC_PER_NODE:=$((8 / NNODES))}" "${OUTPUT_DIR:=out/smoke}"
  : "${DATA:=$ROOT/examples/shardline.txt}"
  export HF_HUB_OFFLINE=1
  find_python
  MODEL=$OUTPUT_DIR/untrained-${NODE_RANK:-0}
  "$PYTHON" "$ROOT/scripts/make_tiny_model.py" "$MODEL"
  keys=(train_from_scratch=true use_cpu=true bf16=false overwrite_output_dir=true
    cutoff_len=64 global_batch_size=16 max_steps=10 learning_rate=3e-3)
else
  : "${TP:=8}" "${PP:=4}" "${MODEL:=Qwen/Qwen2.5-72B}" "${OUTPUT_DIR:=out/qwen2.5-72b}"
  gpus=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true)
  if [ -n "${CUDA_VISIBLE_DEVICES+set}" ] && ((gpus)); then
    gpus=$(tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c . || true)
  fi
  : "${NPROC_PER_NODE:=$((gpus ? gpus : 8))}"
  require_numbers TP PP NPROC_PER_NODE
  if ((gpus < NPROC_PER_NODE || NNODES * NPROC_PER_NODE % (TP * PP))); then
    fail "TP $TP x PP $PP needs $((TP * PP)) GPUs, or a multiple. This job has $NNODES node(s), and this node $gpus GPU(s)." \
      "Qwen2.5-72B needs 4 nodes of 8 GPUs with 80 GB each: weights, gradients and optimizer state take 1.3 TB." \
      "Run this script on each node, with NNODES, NODE_RANK and MASTER_ADDR set, or under srun." \
      "To try it on this machine's CPU with a shrunken model: SMOKE=1 bash scripts/pretrain_72b.sh"
  fi
  [ -n "${DATA:-}" ] || fail "Set DATA to the corpus: a .jsonl or .txt file, or a folder of them."
  find_python
  keys=(train_from_scratch="${FROM_SCRATCH:-false}")
fi

# scripts/train.py checks the job, and then becomes this node's torchrun agent.
export NNODES NODE_RANK NPROC_PER_NODE MASTER_ADDR
exec "$PYTHON" "$ROOT/scripts/train.py" "$ROOT/examples/pretrain_72b.yaml" \
  model_name_or_path="$MODEL" dataset="$DATA" output_dir="$OUTPUT_DIR" \
  tensor_model_parallel_size="$TP" pipeline_model_parallel_size="$PP" "${keys[@]}" "$@"
