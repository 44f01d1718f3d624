"""Expands an absltest suite into one test for each device."""

load("@rules_python//python:defs.bzl", "py_test")

DEVICES = ["cpu", "cuda", "rocm", "tpu"]

def device_test(name, devices = DEVICES, imitated = [], data = [], shard_count = 1, optimized = False):
    """Declares `name`_`device`, tagged with the device, and a suite `name` of them all.

    Args:
      name: the suite's file, without `.py`.
      devices: where it can run.
      imitated: devices whose cases also run on the CPU, on imitations of their kernels.
      data: files that it reads.
      shard_count: how many processes share its cases.
      optimized: whether it tests the rounding of XLA's code, or runs enough of it to need it fast.
    """
    runs = {device: (device, {"JAX_EXT_TEST_DEVICE": device}) for device in devices}
    for device in imitated:
        runs[device + "_imitated"] = ("cpu", runs[device][1] | {"JAX_EXT_TEST_IMITATED": "1"})
    for suffix, (tag, env) in runs.items():
        quick = suffix.endswith("_imitated") or (suffix == "cpu" and not optimized)
        py_test(
            name = name + "_" + suffix,
            srcs = [name + ".py"],
            main = name + ".py",
            data = data,
            env = env | ({"JAX_EXT_TEST_UNOPTIMIZED": "1"} if quick else {}),
            shard_count = shard_count,
            timeout = "long",
            tags = [tag] + ([] if tag == "cpu" else ["exclusive"]),
            deps = ["//tests/support"],
        )
    native.test_suite(name = name, tests = [name + "_" + suffix for suffix in runs])
