"""Expands an absltest suite into one test for each device."""

load("@rules_python//python:defs.bzl", "py_test")

DEVICES = ["cpu", "cuda", "rocm", "tpu"]

def device_test(name, devices = DEVICES, data = [], shard_count = 1):
    """Declares `name`_`device`, tagged with the device, and a suite `name` of them all.

    Args:
      name: the suite's file, without `.py`.
      devices: where it can run.
      data: files that it reads.
      shard_count: how many processes share its cases.
    """
    for device in devices:
        py_test(
            name = name + "_" + device,
            srcs = [name + ".py"],
            main = name + ".py",
            data = data,
            env = {"JAX_EXT_TEST_DEVICE": device},
            shard_count = shard_count,
            timeout = "long",
            tags = [device] + ([] if device == "cpu" else ["exclusive"]),
            deps = [":support"],
        )
    native.test_suite(name = name, tests = [name + "_" + device for device in devices])
