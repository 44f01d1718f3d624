#!/usr/bin/env bash
# Installs the Bazel wheel, and the last commit by its git URL, and runs the kernels from each.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

rm -rf dist
python3 build/build.py wheel
python3 -m venv "$scratch/environment"
python=$scratch/environment/bin/python
git clone --quiet "$checkout" "$scratch/unbuilt"

for package in "$checkout"/dist/*.whl "git+file://$checkout"; do
  "$python" -m pip install --quiet "$package"
  # Python started in a checkout that was never built must find the installed kernels too.
  for folder in "$scratch" "$scratch/unbuilt"; do
    (cd "$folder" && "$python" -W error - < "$checkout/ci/installed.py")
  done
  "$python" -m pip uninstall --quiet --yes jax_ext
done
