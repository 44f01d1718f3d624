"""The test suites. JAX_EXT_TEST_DEVICE names the device that they must run on."""

import os

DEVICE = os.environ.get("JAX_EXT_TEST_DEVICE", "cpu")
os.environ["JAX_PLATFORMS"] = DEVICE if DEVICE == "cpu" else f"{DEVICE},cpu"
