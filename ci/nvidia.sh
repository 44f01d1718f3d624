#!/usr/bin/env bash
# Checks the CUDA back ends as far as NVIDIA's packages allow without a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# An environment of its own: with no GPU, JAX's CUDA plugin complains at every start.
export JAX_EXT_VENV=.cache/cuda
python3 build/build.py test --config=nvidia

rm -rf dist
python3 build/build.py wheel --cuda
python=$checkout/$JAX_EXT_VENV/bin/python
"$python" -m pip install --quiet --no-deps --prefix "$scratch" dist/*.whl
cd "$scratch"
PYTHONPATH=$(echo "$scratch"/lib*/python*/site-packages | tr ' ' :) "$python" -c '
from jax_ext._src import plugin
assert not (reason := plugin.why_missing("cuda")), reason
print("Loaded", plugin.modules["cuda"].__file__)'
