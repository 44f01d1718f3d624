#!/usr/bin/env bash
# The adapters and the patch against the newest Flax, Equinox and Keras, which need a newer Python.
set -euo pipefail
cd "$(dirname "$0")/.."
export JAX_PLATFORMS=cpu

python=.cache/newest/bin/python
[[ -x $python ]] || "$(python3 build/tools.py python=3.13)/python3.13" -m venv .cache/newest
# Flax 0.12.12 cannot import NNX on jax 0.12.2.
"$python" -m pip install --quiet --upgrade flax equinox keras optax "jax==0.12.1" "jaxlib==0.12.1" \
  pybind11 absl-py scipy mpmath pytest pytest-xdist
CXXFLAGS=-O0 "$python" build/native.py cpu
JAX_EXT_TEST_THOROUGH=1 "$python" -m pytest --quiet --numprocesses auto tests/frameworks
"$python" -m pytest --quiet --numprocesses auto tests/{patch,explain}_test.py
