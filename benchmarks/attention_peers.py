"""Attention in each library, with the inputs already in the layout that the library prefers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
import torch

import jax_ext
from benchmarks import onnx_peer
from benchmarks.timing import OURS, Contender, jitted


@dataclasses.dataclass(frozen=True)
class Shape:
  name: str
  batch: int
  queries: int
  keys: int
  heads: int
  key_heads: int
  width: int
  causal: bool = False
  window: int | None = None

  def inputs(self) -> list[np.ndarray]:
    """The query, key, value and the output's cotangent."""
    random = np.random.default_rng(0)
    query = (self.batch, self.queries, self.heads, self.width)
    key = (self.batch, self.keys, self.key_heads, self.width)
    return [random.standard_normal(shape, np.float32) for shape in (query, key, key, query)]

  def visible(self) -> np.ndarray:
    distance = np.arange(self.queries)[:, None] - np.arange(self.keys)
    left = self.keys if self.window is None else self.window
    return (distance >= 0) & (distance <= left) if self.causal else np.ones_like(distance, bool)

  def flops(self, training: bool) -> float:
    """Over visible pairs only: two products forward, and five more backward."""
    pairs = self.batch * self.heads * int(self.visible().sum())
    return 2.0 * pairs * self.width * (7 if training else 2)


def in_jax(attend: Callable[..., Any], inputs: list[np.ndarray], training: bool) -> Contender:
  def step(query: Any, key: Any, value: Any, cotangent: Any) -> Any:
    output, pullback = jax.vjp(attend, query, key, value)
    return output, *pullback(cotangent)

  return jitted(step, *inputs) if training else jitted(attend, *inputs[:3])


def in_torch(shape: Shape, inputs: list[np.ndarray], training: bool) -> Contender:
  *operands, cotangent = (torch.from_numpy(x).transpose(1, 2).contiguous() for x in inputs)
  options: dict[str, Any] = {"enable_gqa": shape.heads != shape.key_heads}
  if shape.window is not None:
    options["attn_mask"] = torch.where(torch.from_numpy(shape.visible()), 0.0, -torch.inf)
  else:
    options["is_causal"] = shape.causal
  for operand in operands:
    operand.requires_grad_(training)

  def run() -> list[torch.Tensor]:
    output = torch.nn.functional.scaled_dot_product_attention(*operands, **options)
    return [output, *torch.autograd.grad(output, operands, cotangent)] if training else [output]

  return Contender(run, lambda results: [x.detach().transpose(1, 2).float() for x in results])


def _in_torch_with_groups_as_queries(shape: Shape, inputs: list[np.ndarray]) -> Contender:
  """A trick for decoding, which lets PyTorch read each key head once."""
  query = inputs[0].reshape(shape.batch, shape.key_heads, -1, shape.width).swapaxes(1, 2)
  folded = in_torch(dataclasses.replace(shape, heads=shape.key_heads), [query, *inputs[1:]], False)
  return Contender(folded.run, lambda results: [results[0].reshape(inputs[0].shape)])


def _in_onnx(
  operator: str, names: list[str], feed: dict[str, np.ndarray], like: np.ndarray, **attributes: Any
) -> Contender:
  """Caches are bound to their own outputs, so that ONNX Runtime does not copy them."""
  outputs = ["output"] + ["new_key", "new_value"] * (operator == "GroupQueryAttention")
  node = onnx.helper.make_node(operator, names, outputs, domain="com.microsoft", **attributes)
  session = onnx_peer.session([node], feed, outputs)
  binding = session.io_binding()
  values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feed.items()}
  for name, value in values.items():
    binding.bind_ortvalue_input(name, value)
  binding.bind_output("output")
  for name in outputs[1:]:
    binding.bind_ortvalue_output(name, values[name.replace("new", "past")])

  def run() -> Any:
    session.run_with_iobinding(binding)
    return values

  return Contender(run, lambda _: [binding.copy_outputs_to_cpu()[0].reshape(like.shape)])


def _onnx_ways(shape: Shape, inputs: list[np.ndarray]) -> dict[str, Contender]:
  query, key, value = (x.reshape(*x.shape[:2], -1) for x in inputs[:3])
  ways = {}
  if shape.heads == shape.key_heads and shape.window is None:
    feed = {"query": query, "key": key, "value": value}
    attributes = {"num_heads": shape.heads, "unidirectional": int(shape.causal)}
    ways["MultiHeadAttention"] = _in_onnx(
      "MultiHeadAttention", list(feed), feed, inputs[0], **attributes
    )
  if shape.queries == 1 or (shape.causal and shape.queries == shape.keys):
    feed = {
      "query": query,
      "key": key[:, -shape.queries :].copy(),
      "value": value[:, -shape.queries :].copy(),
      "past_key": inputs[1].swapaxes(1, 2).copy(),
      "past_value": inputs[2].swapaxes(1, 2).copy(),
      "last_positions": np.full(shape.batch, shape.keys - 1, np.int32),
      "length": np.array(shape.keys, np.int32),
    }
    attributes = {"num_heads": shape.heads, "kv_num_heads": shape.key_heads}
    if shape.window is not None:
      attributes["local_window_size"] = shape.window + 1
    ways["GroupQueryAttention"] = _in_onnx(
      "GroupQueryAttention", list(feed), feed, inputs[0], **attributes
    )
  return {f"ONNX Runtime/{name}": way for name, way in ways.items()}


def contenders(shape: Shape, training: bool) -> dict[str, Contender]:
  inputs = shape.inputs()
  window = None if shape.window is None else (shape.window, 0)
  options = {"is_causal": shape.causal, "local_window_size": window}
  ours = functools.partial(jax_ext.nn.dot_product_attention, **options)
  everyone = {OURS: in_jax(ours, inputs, training), "PyTorch": in_torch(shape, inputs, training)}
  if not training:
    if shape.queries == 1 and shape.heads != shape.key_heads:
      everyone["PyTorch/groups as queries"] = _in_torch_with_groups_as_queries(shape, inputs)
    everyone.update(_onnx_ways(shape, inputs))
  theirs = functools.partial(jax.nn.dot_product_attention, **options)
  return {**everyone, "jax.nn": in_jax(theirs, inputs, training)}
