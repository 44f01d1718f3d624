#!/usr/bin/env bash
# Runs every case of the suites that otherwise take a seeded share of theirs.
set -euo pipefail
cd "$(dirname "$0")/.."

whole=()
for suite in tests/*_test.py; do
  grep -qE 'harness\.(sample|product)' "$suite" || whole+=("-//tests:$(basename "$suite" .py)_cpu")
done
python3 build/build.py test --test_env=JAX_EXT_TEST_THOROUGH=1 -- "${whole[@]}"
