name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  JAX_PLATFORMS: cpu

jobs:
  linux:
    name: ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        command:
          - python3 build/build.py test --config=cpu
          - python3 build/build.py thorough
          - python3 build/build.py docs
          - ci/lint.sh
          - ci/packages.sh
          - ci/sanitizers.sh
          - ci/platforms.sh
          - ci/frameworks.sh
          - ci/peers.sh
          - ci/nvidia.sh
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # ci/packages.sh clones the checkout.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ${{ matrix.command }}

  readme:
    name: The README on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04-arm, macos-15, windows-2025]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install .
      - run: python -W error ci/installed.py
      - run: python build/build.py demo --steps 5
      - run: python build/build.py test
