"""The cuDNN handler, end to end on an imitation that enforces cuDNN's contract."""

import collections
import concurrent.futures
import dataclasses
import itertools

import jax
import numpy as np
from absl.testing import absltest, parameterized

from jax_ext import rnn
from jax_ext._src import plugin
from jaxlib_ext import _cpu
from tests import harness, nvidia, recurrent_contract
from tests.nvidia import _imitation
from tests.recurrent_cases import sized

nvidia.serve_cudnn_on_the_cpu(_imitation)
_unused_widths = itertools.count(41)


def new_model(dtype=np.float32, **options):
  """The handler checks a model's offsets only once, and has not seen this one."""
  return sized(rnn.LSTM(next(_unused_widths), 2, **options), 2, 3, dtype=dtype)


def counted(run):
  before = collections.Counter(_imitation.counts())
  jax.block_until_ready(run())
  return collections.Counter(_imitation.counts()) - before


class ContractTest(recurrent_contract.VendorContract):
  implementation = "cudnn"


class HandlerTest(harness.TestCase):
  def setUp(self):
    super().setUp()
    _imitation.reset()

  def test_inference_has_no_reserve_and_does_not_wait_for_the_stream(self):
    case = new_model()
    counts = counted(lambda: case.apply("cudnn", case.arrays))
    self.assertEqual((counts["inference passes"], counts["training passes"]), (1, 0))
    self.assertEqual(_imitation.calls().count("allocate"), 2)  # The lengths and the workspace.
    self.assertNotIn("cudaStreamSynchronize", _imitation.calls())

  def test_the_weights_pass_runs_only_when_asked_for(self):
    case = new_model()
    jax.grad(lambda x: case.apply("cudnn", case.arrays | {"x": x})[0].sum())(case.arrays["x"])
    self.assertIn("cudnnRNNBackwardData_v8", _imitation.calls())
    self.assertNotIn("cudnnRNNBackwardWeights_v8", _imitation.calls())

  @parameterized.parameters(
    (None, "highest", False),
    (None, None, True),
    ("highest", None, False),
    ("high", "highest", True),
  )
  def test_precision_governs_tf32(self, precision, default, allowed):
    case = new_model(precision=precision)
    with jax.default_matmul_precision(default):
      counts = counted(lambda: case.apply("cudnn", case.arrays))
    self.assertEqual(counts["with tensor cores"], allowed)
    self.assertEqual(counts["without tensor cores"], not allowed)

  def test_handles_and_checks_are_reused(self):
    run = new_model().compile("cudnn")
    first = run()
    _imitation.reset()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
      for result in pool.map(lambda _: run(), range(200)):
        self.assert_same_bits(result, first)
    self.assertLess(_imitation.calls().count("cudnnCreate"), 16)
    self.assertNotIn("cudnnGetRNNWeightParams", _imitation.calls())

  @parameterized.parameters(None, [3, 1])
  def test_each_failure_is_a_readable_error_and_leaks_nothing(self, *lengths):
    case = dataclasses.replace(new_model(), lengths=np.array(lengths) if lengths[0] else None)
    gradient = jax.jit(jax.grad(lambda arrays: case.apply("cudnn", arrays)[0].sum()))
    first = jax.block_until_ready(gradient(case.arrays))
    _imitation.reset()
    jax.block_until_ready(gradient(case.arrays))
    calls, handles = _imitation.calls(), _imitation.counts()["handles"]
    self.assertGreater(len(calls), 20)
    for index, function in enumerate(calls):
      _imitation.reset(failing_call=index)
      message = "out of memory" if function == "allocate" else f"{function} failed.*injected"
      with self.assertRaisesRegex(Exception, f"jax_ext: {message}"):
        jax.block_until_ready(gradient(case.arrays))
      self.assertEqual(_imitation.counts()["descriptors"], 0, function)
    _imitation.reset()
    self.assert_same_bits(gradient(case.arrays), first)
    self.assertEqual(_imitation.counts()["handles"], handles)

  @parameterized.parameters(
    ("padded weights", "float32", r"wants \d+ bytes of weights"),
    ("swapped gates", "float32", "at an offset that jax_ext does not expect"),
    ("old version", "bfloat16", "bfloat16 needs cuDNN 9.13 or later, and this is 9.12.0"),
  )
  def test_a_library_that_differs_is_refused(self, fault, dtype, message):
    case = new_model(jax.numpy.dtype(dtype))
    _imitation.reset(fault=fault)
    with self.assertRaisesRegex(Exception, message):
      jax.block_until_ready(case.apply("cudnn", case.arrays))
    self.assertNotIn("cudnnRNNForward", _imitation.calls())
    self.assertEqual(_imitation.counts()["descriptors"], 0)

  def test_sizes_keep_all_64_bits(self):
    case, before = new_model(), _imitation.counts().get("allocated bytes", 0)
    _imitation.reset(fault="huge spaces")
    with self.assertRaisesRegex(Exception, "out of memory"):
      jax.block_until_ready(case.apply("cudnn", case.arrays))
    self.assertBetween(_imitation.counts()["allocated bytes"] - before, 5 << 32, (5 << 32) + 1000)


def zeros(*shape, dtype=np.float32):
  return np.zeros(shape, dtype)


GRU = _cpu.pack_rnn_descriptor(
  cell="gru",
  dtype="float32",
  layers=1,
  inputs=2,
  units=3,
  projection=0,
  bidirectional=False,
  biases=True,
  allow_tf32=False,
)


class BoundaryTest(harness.TestCase):
  @parameterized.parameters(
    ({"weights": zeros(62)}, {}, GRU, r"weights: expected shape \(63\)"),
    ({"x": zeros(4, 2)}, {}, GRU, "x: expected rank 3"),
    ({"x": zeros(4, 5, 2, dtype=np.float16)}, {}, GRU, "x: expected float32"),
    ({"x": zeros(0, 5, 2)}, {}, GRU, "at least one sequence"),
    ({"h_0": zeros(1, 3, 3)}, {}, GRU, "h_0: expected shape"),
    ({"c_0": zeros(1, 4, 3)}, {}, GRU, "no second state"),
    ({"lengths": np.int32([5, 1, 0, 2])}, {}, GRU, "lengths: expected values from 1"),
    ({"lengths": np.int32([5, 1, 6, 2])}, {}, GRU, "lengths: expected values from 1"),
    ({"resets": zeros(4, 5, dtype=bool)}, {}, GRU, "resets: .*does not know"),
    ({}, {"y": zeros(4, 5, 2)}, GRU, "y: expected shape"),
    ({}, {}, GRU[:-1], "the length to be 23, got 22"),
    ({}, {}, b"\2" + GRU[1:] + b"more", "the version to be 1, got 2"),
    ({}, {}, GRU[:4] + b"\11" + GRU[5:], "cell to be 0 to 3, got 9"),
  )
  def test_refuses_bad_calls(self, operands, results, descriptor, pattern):
    _imitation.reset()
    operands = {"x": zeros(4, 5, 2), "weights": zeros(63)} | operands
    results = {"y": zeros(4, 5, 3)} | results
    results = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in results.items()}
    attributes = {"descriptor": np.frombuffer(descriptor, np.uint8)}
    with self.assertRaisesRegex(Exception, f"jax_ext: .*{pattern}"):
      jax.block_until_ready(
        plugin.call("jax_ext_cudnn_rnn_forward_v1", operands, results, attributes)
      )


if __name__ == "__main__":
  absltest.main()
