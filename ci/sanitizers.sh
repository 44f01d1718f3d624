#!/usr/bin/env bash
# The native tests under AddressSanitizer with UBSan, and under ThreadSanitizer. Takes a seed count.
set -euo pipefail
cd "$(dirname "$0")/.."

python3 build/build.py test --config=asan --test_arg="${1:-50}"
# ThreadSanitizer cannot start where the kernel spreads addresses very widely.
python3 build/build.py test --config=tsan --test_arg="${1:-50}" --run_under="setarch $(uname -m) -R"
