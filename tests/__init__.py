"""The test suites. JAX_EXT_TEST_DEVICE names the device that they must run on.

With JAX_EXT_TEST_IMITATED, the CPU stands in for that device and imitations for its kernels.
JAX_EXT_TEST_UNOPTIMIZED turns off LLVM's optimiser, which takes half of most suites' time.
"""

import gc
import os

gc.set_threshold(50_000, 50, 100)  # By default, collecting takes a tenth of the time of tracing.

DEVICE = os.environ.get("JAX_EXT_TEST_DEVICE", "cpu")
IMITATED = bool(os.environ.get("JAX_EXT_TEST_IMITATED"))
THOROUGH = bool(os.environ.get("JAX_EXT_TEST_THOROUGH"))
if os.environ.get("JAX_EXT_TEST_UNOPTIMIZED") and not THOROUGH:
  os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
os.environ["JAX_PLATFORMS"] = "cpu" if DEVICE == "cpu" or IMITATED else f"{DEVICE},cpu"
