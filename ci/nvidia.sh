#!/usr/bin/env bash
# Checks the CUDA back ends as far as NVIDIA's packages allow without a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."

# An environment of its own: with no GPU, JAX's CUDA plugin complains at every start.
JAX_EXT_VENV=.cache/cuda python3 build/build.py test --config=nvidia
