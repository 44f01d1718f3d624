#!/usr/bin/env bash
# Builds, tests and benchmarks on an NVIDIA GPU, with g++ alone: no Bazel and no network.
#
# $PYTHON (python3) needs jax[cuda13], pybind11 and absl-py, and may have PyTorch. CUDA's headers come
# from nvidia-cuda-crt and nvidia-cuda-cccl, or else from the toolkit in $CUDA_HOME. Logs go to the
# folder given, or to .cache/gpu. Each stage has a time limit, so that the whole takes under 10
# minutes, and a failure does not stop the stages after it.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
logs=${1:-.cache/gpu}
mkdir -p "$logs"
export CXX=${CXX:-g++} PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
export CXXFLAGS="${CXXFLAGS:-} -idirafter ${CUDA_HOME:-/usr/local/cuda}/include"
export XLA_PYTHON_CLIENT_PREALLOCATE=false  # Several processes share the GPU.
export JAX_PLATFORMS=cuda,cpu JAX_EXT_TEST_DEVICE=cuda JAX_EXT_TEST_THOROUGH=1
failed=0

stage() {
  local name=$1 seconds=$2
  shift 2
  if timeout "$seconds" "$python" "$@" > "$logs/$name.log" 2>&1; then
    echo "$name: passed"
  else
    echo "$name: FAILED with status $?; the end of $logs/$name.log:"
    tail -n 25 "$logs/$name.log"
    return 1
  fi
}

stage build 150 build/native.py cpu cuda || exit 1
stage device 20 -c 'import tests.harness' || exit 1

# Tuning XLA's own products would take most of the tests' time.
flags=${XLA_FLAGS:-}
export XLA_FLAGS="$flags --xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
jobs=()
stage check 240 -m jax_ext check --require cuda &
jobs+=($!)
export TEST_TOTAL_SHARDS=$(($(nproc) >= 12 ? 6 : 3))  # Compiling takes most of the time.
for ((shard = 0; shard < TEST_TOTAL_SHARDS; shard++)); do
  export TEST_SHARD_INDEX=$shard
  stage "attention_$shard" 240 tests/nn_test.py CudnnTest &
  jobs+=($!)
  stage "recurrent_$shard" 240 tests/rnn_test.py VendorTest &
  jobs+=($!)
done
for job in "${jobs[@]}"; do wait "$job" || failed=1; done

XLA_FLAGS=$flags stage benchmarks 170 -m benchmarks.gpu || failed=1
cat "$logs/check.log" "$logs/benchmarks.log"
exit $failed
