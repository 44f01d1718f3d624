"""XLA's GPU compiler takes our calls for an H100. Nothing runs."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P
from jax.experimental import topologies

from jax_ext._src import plugin, vendor
from tests import harness, vendor_programs

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 24 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


@functools.cache
def devices(count):
  shape = f"1x1x{count}"
  return topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=shape).devices


def compiled_text(function, shapes, spec=None):
  mesh = jax.sharding.Mesh(np.array(devices(1 if spec is None else 2)), "x")
  placed = [
    jax.ShapeDtypeStruct(
      x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec if spec and x.ndim > 1 else P())
    )
    for x in shapes
  ]
  return jax.jit(function).lower(*placed).compile().as_text()


class CompileTest(harness.TestCase):
  def test_the_plugin_links_and_loads(self):
    self.assertIsNone(plugin.why_missing("cuda", "jax_ext_cudnn_rnn_backward_v1"))
    self.assertRegex(plugin.modules["cuda"].library_version(), r"^9\.\d+\.\d+$")

  @parameterized.parameters(*vendor_programs.PROGRAMS)
  def test_compiles_in_strict_mode(self, name):
    program = vendor_programs.PROGRAMS[name]
    with harness.strict_mode():
      text = compiled_text(program.training_step("cudnn"), program.shapes)
    for target in program.targets["cudnn"]:
      self.assertIn(f'custom_call_target="{target}"', text)

  @parameterized.parameters("causal", "lstm")
  def test_the_portable_path_compiles(self, name):
    program = vendor_programs.PROGRAMS[name]
    with mock.patch.dict(
      vendor.PASSED_ON_HARDWARE, dict.fromkeys(vendor.PASSED_ON_HARDWARE, False)
    ):
      text = compiled_text(program.training_step(None), program.shapes)
    self.assertNotRegex(text, r'custom_call_target="(jax_ext|__cudnn\$fmha)')

  @parameterized.parameters("causal", "lstm")
  def test_a_sharded_batch_is_not_gathered(self, name):
    program = vendor_programs.PROGRAMS[name]
    text = compiled_text(program.training_step("cudnn"), program.shapes, P("x"))
    self.assertIn(program.targets["cudnn"][-1], text)
    self.assertNotIn("all-gather", text)

  def test_an_unknown_target_does_not_compile(self):
    """Otherwise these tests would say nothing of the plugin."""
    shape = jax.ShapeDtypeStruct((2,), jnp.float32)
    with self.assertRaisesRegex(Exception, "jax_ext_nothing_v1"):
      compiled_text(jax.ffi.ffi_call("jax_ext_nothing_v1", shape), [shape])


if __name__ == "__main__":
  absltest.main()
