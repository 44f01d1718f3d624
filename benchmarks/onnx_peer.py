"""Runs graphs in ONNX Runtime."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime

from benchmarks import machine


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
  operator_sets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
  model = helper.make_model(graph, opset_imports=operator_sets, ir_version=10)
  options = onnxruntime.SessionOptions()
  options.intra_op_num_threads = machine.CORES
  options.log_severity_level = 3
  return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
