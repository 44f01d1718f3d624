#!/usr/bin/env bash
# The GPU suites on newer versions of JAX, without a GPU: on imitations, and through XLA's compiler.
set -euo pipefail
cd "$(dirname "$0")/.."
export JAX_PLATFORMS=cpu
newer=$(python3 build/tools.py python=3.13)/python3.13

# check ENVIRONMENT REQUIREMENT...
check() {
  python=.cache/$1/bin/python
  [[ -x $python ]] || "$newer" -m venv ".cache/$1"
  "$python" -m pip install --quiet "${@:2}" pybind11 absl-py scipy pytest pytest-xdist
  CXXFLAGS=-O0 "$python" build/native.py cpu cuda imitation # The CPU's kernels do not run.
  "$python" -m pytest --quiet --numprocesses 2 tests/nvidia/{compile,stock,handler,kernels}_test.py tests/lowering_test.py
  JAX_EXT_TEST_DEVICE=cuda JAX_EXT_TEST_IMITATED=1 "$python" -m pytest --quiet --numprocesses 2 tests/nn_test.py
}

headers=(nvidia-cuda-crt nvidia-cuda-cccl)
check jax11 "jax[cuda13]==0.11.2" "${headers[@]}"
check jax12 "jax[cuda13]==0.12.1" "nvidia-cudnn-cu13==9.24.*" "${headers[@]}"

# From jax 0.12, XLA can run cuDNN's graph builder on a described GPU. That needs a driver to link.
stub=$(dirname "$(python3 build/tools.py cuda-driver-dev_linux-64)")/targets/x86_64-linux/lib/stubs
ln -sf libcuda.so "$stub/libcuda.so.1"
LD_LIBRARY_PATH=$stub \
  XLA_FLAGS=--xla_gpu_cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS \
  "$python" -m pytest --quiet --numprocesses 2 tests/nvidia/graph_test.py
