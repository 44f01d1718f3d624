name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        command:
          - python3 build/build.py test
          - python3 build/build.py thorough
          - ci/lint.sh
          - ci/packages.sh
          - ci/sanitizers.sh
          - ci/emulated.sh
          - ci/frameworks.sh
          - ci/peers.sh
          - ci/nvidia.sh
    env:
      JAX_PLATFORMS: cpu
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # ci/packages.sh clones the checkout.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ${{ matrix.command }}
