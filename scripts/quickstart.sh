#!/usr/bin/env bash
# Sets up whatever is missing, trains SmolLM2-135M on four ranks, and loads the result in plain transformers.
# Arguments go to `shardline train`.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
find_python
cd "$ROOT"

model=HuggingFaceTB/SmolLM2-135M
keys=()
if ! "$PYTHON" - "$model" <<'END'; then
import sys
from huggingface_hub import hf_hub_download

try:
    hf_hub_download(sys.argv[1], "model.safetensors")
except Exception as error:
    sys.exit(f"{sys.argv[1]} cannot be downloaded ({type(error).__name__}).")
END
  echo "The hub cannot be reached, so this trains a tiny model from scratch instead."
  model=out/tiny-model
  "$PYTHON" scripts/make_tiny_model.py "$model"
  keys=(train_from_scratch=true learning_rate=5e-3 max_steps=150 logging_steps=10)
fi

NNODES=1 NODE_RANK=0 NPROC_PER_NODE=4 "$PYTHON" scripts/train.py examples/quickstart.yaml \
  model_name_or_path="$model" ${keys[@]+"${keys[@]}"} "$@"
"$PYTHON" examples/generate.py out/quickstart "Shardline is"
