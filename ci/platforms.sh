#!/usr/bin/env bash
# All that a Linux machine can check of macOS and Windows, and the set-up of the release wheels.
set -euo pipefail
cd "$(dirname "$0")/.."

ci/cross.sh macos
ci/cross.sh macos test --output .cache/cross/kernels_test
ci/cross.sh windows
ci/cross.sh windows test
for platform in linux macos windows; do
  .venv/bin/python -m cibuildwheel --platform $platform --archs all --print-build-identifiers
done
if [[ $(uname -m) != x86_64 ]]; then
  echo "The Windows build was linked and not run: Wine needs an x86-64 machine for it."
  exit
fi

ci/debian.sh wine wine64
export WINEPREFIX=$PWD/.cache/wine WINEDEBUG=-all
wine winecfg -v win10
wine .cache/kernels_test.exe "${1:-100}"

# The plugin in Windows's own Python and jaxlib.
packages=.cache/cross/packages
rm -rf $packages
.venv/bin/python -m pip install --quiet --platform win_amd64 --only-binary :all: --target $packages jax
cp -r jax_ext jaxlib_ext $packages
cp .cache/cross/_cpu.pyd $packages/jaxlib_ext
# Wine's own C and C++ libraries lack what NumPy and jaxlib use, so take those that came with Python.
export WINEDLLOVERRIDES='ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_1,msvcp140_2,concrt140=n,b;winedbg.exe=d'
# Under Wine, Python can start on pipes but not on every file.
: | PYTHONPATH=$packages wine .cache/tools/python-win-64/python.exe -W error -P ci/installed.py 2>&1 | cat
