#!/usr/bin/env bash
# Every suite on the newest JAX, which needs a newer Python.
set -euo pipefail
cd "$(dirname "$0")/.."

# A fresh copy, so that JAX is the newest and the checkout's plugin stays as it is.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents --target-directory "$scratch"
python=$(python3 build/tools.py python=3.13)/python3.13
cd "$scratch"
# As in a release, the plugin is built on the oldest jaxlib's headers.
"$python" build/build.py setup test
.venv/bin/python build/native.py test
.venv/bin/python -m pip install --quiet --upgrade jax jaxlib
.venv/bin/python -c 'import jax; print("jax", jax.__version__)'
.venv/bin/python build/suites.py
