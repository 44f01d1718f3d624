#!/usr/bin/env bash
# The adapters, against Flax, Equinox and Keras.
set -euo pipefail
cd "$(dirname "$0")/.."

python3 build/build.py setup test flax equinox keras
.venv/bin/python -m pytest --quiet --numprocesses auto tests/frameworks
