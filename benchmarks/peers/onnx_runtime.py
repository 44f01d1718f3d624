"""The workloads in ONNX Runtime, which has no training steps."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime

from benchmarks import machine
from benchmarks.timing import Contender
from benchmarks.workloads.attention import Attention
from benchmarks.workloads.dense import Dense
from benchmarks.workloads.linear_recurrence import LinearRecurrence
from benchmarks.workloads.recurrent import Recurrent
from jaxlib_ext import _cpu

_OWN_DOMAIN = "com.microsoft"  # Of the operators that are not in the standard.
_ABSENT = ""  # The name of an optional input that is left out.
_GATE_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}  # ONNX's gates, by their places among ours.
_INPUTS_TO_A_SCALE = 128


def session(
  nodes: Sequence[onnx.NodeProto],
  inputs: Mapping[str, np.ndarray],
  outputs: Sequence[str],
  constants: Mapping[str, np.ndarray] | None = None,
) -> onnxruntime.InferenceSession:
  helper = onnx.helper
  graph = helper.make_graph(
    nodes,
    "benchmark",
    [
      helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
      for name, x in inputs.items()
    ],
    [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
    [onnx.numpy_helper.from_array(x, name) for name, x in (constants or {}).items()],
  )
  operator_sets = [helper.make_opsetid("", 21), helper.make_opsetid(_OWN_DOMAIN, 1)]
  model = helper.make_model(graph, opset_imports=operator_sets, ir_version=10)
  options = onnxruntime.SessionOptions()
  options.intra_op_num_threads = machine.CORES
  options.log_severity_level = 3
  return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _bound_attention(
  node: onnx.NodeProto, feed: Mapping[str, np.ndarray], shape: tuple[int, ...]
) -> Contender:
  """Caches are bound to their own outputs, so that ONNX Runtime does not copy them."""
  prepared = session([node], feed, node.output)
  binding = prepared.io_binding()
  values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feed.items()}
  for name, value in values.items():
    binding.bind_ortvalue_input(name, value)
  binding.bind_output("output")
  for name in node.output[1:]:
    binding.bind_ortvalue_output(name, values[name.replace("new", "past")])

  def run() -> object:
    prepared.run_with_iobinding(binding)
    return values  # The binding does not keep them alive.

  return Contender(run, lambda _: [binding.copy_outputs_to_cpu()[0].reshape(shape)])


def attention(workload: Attention) -> list[Contender]:
  if workload.training or workload.dtype != "float32":
    return []
  inputs = workload.inputs()
  query, key, value = (x.reshape(*x.shape[:2], -1) for x in inputs[:3])
  make_node = functools.partial(onnx.helper.make_node, domain=_OWN_DOMAIN, num_heads=workload.heads)
  ways = []
  if workload.heads == workload.key_heads and workload.window is None:
    feed = {"query": query, "key": key, "value": value}
    node = make_node("MultiHeadAttention", feed, ["output"], unidirectional=int(workload.causal))
    ways.append(_bound_attention(node, feed, inputs[0].shape))
  if workload.queries == 1 or (workload.causal and workload.queries == workload.keys):
    feed = {
      "query": query,
      "key": key[:, -workload.queries :].copy(),
      "value": value[:, -workload.queries :].copy(),
      "past_key": inputs[1].swapaxes(1, 2).copy(),
      "past_value": inputs[2].swapaxes(1, 2).copy(),
      "last_positions": np.full(workload.batch, workload.keys - 1, np.int32),
      "length": np.array(workload.keys, np.int32),
    }
    node = make_node(
      "GroupQueryAttention",
      feed,
      ["output", "new_key", "new_value"],
      kv_num_heads=workload.key_heads,
      local_window_size=None if workload.window is None else workload.window + 1,
    )
    ways.append(_bound_attention(node, feed, inputs[0].shape))
  return ways


def _quantized(name: str, matrices: np.ndarray) -> dict[str, np.ndarray]:
  """Int8 matrices, scales and zero points. Without VNNI, 8 bits would overflow its sums."""
  has_vnni = any("vnni" in name for name in _cpu.supported_instruction_sets())
  scales = np.abs(matrices).max(2) / (127 if has_vnni else 63)
  return {
    name: np.round(matrices / scales[..., None]).astype(np.int8).mT.copy(),
    f"{name}_scale": scales,
    f"{name}_zero": np.zeros_like(scales, np.int8),
  }


def _recurrent(workload: Recurrent, int8: bool) -> Contender:
  """The weights are constants of the graph, so that ONNX Runtime packs them only once."""
  inputs, make_node = workload.inputs(), onnx.helper.make_node
  parts, order = workload.unpack(inputs.weights), _GATE_ORDER[workload.cell]

  def reordered(array: np.ndarray) -> np.ndarray:
    gates = np.split(array, len(order))
    return np.concatenate([gates[place] for place in order])

  make_layer = functools.partial(
    make_node,
    "DynamicQuantizeLSTM" if int8 else workload.cell,
    domain=_OWN_DOMAIN if int8 else None,
    hidden_size=workload.hidden_size,
    direction="bidirectional" if workload.bidirectional else "forward",
    linear_before_reset=1 if workload.cell == "GRU" else None,
  )
  feed = {"x0": inputs.x.swapaxes(0, 1).copy()}
  if inputs.lengths is not None:
    feed["lengths"] = inputs.lengths
  constants = {"flat": np.int64([workload.steps, workload.batch, -1])}
  nodes, finals = [], []
  for layer in range(workload.layers):
    own = range(layer * workload.directions, (layer + 1) * workload.directions)
    w_ih, w_hh, b_ih, b_hh = (np.stack([reordered(part[i]) for i in own]) for part in parts)
    matrices = {f"W{layer}": w_ih, f"R{layer}": w_hh}
    states = {f"state{layer}_{i}": state[own] for i, state in enumerate(inputs.states)}
    constants |= matrices | {f"B{layer}": np.hstack([b_ih, b_hh])}
    feed |= states
    lengths = "lengths" if workload.ragged else _ABSENT
    names = [f"x{layer}", *matrices, f"B{layer}", lengths, *states]
    if int8:
      names.append(_ABSENT)  # The peepholes.
      for name, matrix in matrices.items():
        constants |= _quantized(name, matrix)
        names += [f"{name}_scale", f"{name}_zero"]
    own_finals = [f"final_{name}" for name in states]
    finals += own_finals
    nodes += [
      make_layer(names, [f"y{layer}", *own_finals]),
      make_node("Transpose", [f"y{layer}"], [f"t{layer}"], perm=[0, 2, 1, 3]),
      make_node("Reshape", [f"t{layer}", "flat"], [f"x{layer + 1}"]),
    ]
  prepared = session(nodes, feed, [f"x{workload.layers}", *finals], constants)
  return Contender(lambda: prepared.run(None, feed), lambda results: [results[0].swapaxes(0, 1)])


def recurrent(workload: Recurrent) -> list[Contender]:
  return [] if workload.training else [_recurrent(workload, int8=False)]


def recurrent_int8(workload: Recurrent) -> list[Contender]:
  """It has no such GRU. Its LSTM rounds the activations to 8 bits too."""
  return [_recurrent(workload, int8=True)] if workload.cell == "LSTM" else []


def linear_attention(**arrays: np.ndarray) -> Contender:
  """Takes the arrays of `nn.linear_attention`, with a key head for each head."""
  shape = arrays["value"].shape
  feed = {name: x if name == "state" else x.reshape(*shape[:2], -1) for name, x in arrays.items()}
  in_order = "query", "key", "value", "state", "log_decay", "beta"
  if "log_decay" in feed:
    rule = "gated_delta" if "beta" in feed else "gated"
  else:
    rule = "delta" if "beta" in feed else "linear"
  node = onnx.helper.make_node(
    "LinearAttention",
    [name if name in feed else _ABSENT for name in in_order],
    ["y", "final"],
    domain=_OWN_DOMAIN,
    q_num_heads=shape[2],
    kv_num_heads=shape[2],
    update_rule=rule,
  )
  prepared = session([node], feed, node.output)
  return Contender(lambda: prepared.run(None, feed), lambda results: [results[0].reshape(shape)])


def linear_recurrence(workload: LinearRecurrence) -> list[Contender]:
  if workload.training or workload.kind not in ("delta", "ssd"):
    return []
  arrays, _ = workload.inputs()
  names = "query", "key", "value", "log_decay", "beta"
  return [linear_attention(**dict(zip(names, arrays, strict=False)))]


def _dense(workload: Dense, accuracy_level: int) -> Contender:
  x, matrix, bias = workload.inputs()
  padded = np.pad(matrix.T, ((0, 0), (0, -workload.input_size % _INPUTS_TO_A_SCALE)))
  groups = padded.reshape(workload.output_size, -1, _INPUTS_TO_A_SCALE)
  scales = np.abs(groups).max(2) / 127
  rounded = (np.round(groups / scales[..., None]) + 128).astype(np.uint8)
  node = onnx.helper.make_node(
    "MatMulNBits",
    ["x", "matrix", "scales", _ABSENT, _ABSENT, "bias"],
    ["y"],
    domain=_OWN_DOMAIN,
    K=workload.input_size,
    N=workload.output_size,
    bits=8,
    block_size=_INPUTS_TO_A_SCALE,
    accuracy_level=accuracy_level,
  )
  prepared = session([node], {"x": x}, ["y"], {"matrix": rounded, "scales": scales, "bias": bias})
  return Contender(lambda: prepared.run(None, {"x": x}))


def dense_int8_weights(workload: Dense) -> list[Contender]:
  """It multiplies in float32, as we do."""
  return [_dense(workload, accuracy_level=1)]


def _dynamic_dense(workload: Dense) -> Contender:
  """As `quantize_dynamic` writes it, with one scale for all the activations."""
  x, matrix, bias = workload.inputs()
  constants = {name: array[0] for name, array in _quantized("matrix", matrix.T[None]).items()}
  node = onnx.helper.make_node(
    "DynamicQuantizeMatMul", ["x", *constants, "bias"], ["y"], domain=_OWN_DOMAIN
  )
  prepared = session([node], {"x": x}, ["y"], constants | {"bias": bias})
  return Contender(lambda: prepared.run(None, {"x": x}))


def dense_int8(workload: Dense) -> list[Contender]:
  """Both ways round the activations to 8 bits too."""
  return [_dense(workload, accuracy_level=4), _dynamic_dense(workload)]
