"""LSTM and GRU in each library, with the inputs already in the layout that the library prefers."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import torch

from benchmarks import onnx_peer
from benchmarks.timing import OURS, Contender, jitted
from jax_ext import rnn


@dataclasses.dataclass(frozen=True)
class Shape:
  name: str
  batch: int
  steps: int
  inputs: int
  hidden: int
  layers: int
  directions: int
  ragged: bool = False


class Problem:
  """One cell at one shape, with its data. A training step gives the gradients of x and weights."""

  def __init__(self, cell: str, shape: Shape) -> None:
    random = np.random.default_rng(0)
    self.cell, self.shape = cell, shape
    self.sizes = shape.inputs, shape.hidden, shape.layers
    self.layer = getattr(rnn, cell)(*self.sizes, bidirectional=shape.directions == 2)
    self.weights = np.asarray(self.layer.init(jax.random.key(0)))
    self.x = random.standard_normal((shape.batch, shape.steps, shape.inputs), np.float32)
    outputs = (shape.batch, shape.steps, shape.directions * shape.hidden)
    self.cotangent = random.standard_normal(outputs, np.float32)
    states = (1 + (cell == "LSTM"), shape.layers * shape.directions, shape.batch, shape.hidden)
    self.states = tuple(random.standard_normal(states, np.float32))
    self.lengths = None
    if shape.ragged:
      self.lengths = random.integers(1, shape.steps + 1, shape.batch, np.int32)
      self.lengths[0] = shape.steps
    unpack = getattr(rnn, f"unpack_{cell.lower()}_weights")
    self.parts = jax.tree.map(np.array, unpack(self.weights, *self.sizes, shape.directions == 2))

  def flatten(self, parts: Any) -> jax.Array:
    return getattr(rnn, f"pack_{self.cell.lower()}_weights")(*parts)

  def flops(self, training: bool) -> float:
    tokens = self.shape.batch * self.shape.steps if self.lengths is None else self.lengths.sum()
    matrices = sum(matrix.size for matrix in jax.tree.leaves(self.parts[:2]))
    return 2.0 * tokens * matrices * (3 if training else 1)


def _in_jax(problem: Problem, run: Callable[..., Any], weights: Any, training: bool) -> Contender:
  def step(weights: Any, x: Any, states: Any, lengths: Any, cotangent: Any) -> Any:
    y, pullback, _ = jax.vjp(lambda x, w: run(w, x, states, lengths), x, weights, has_aux=True)
    return y, *pullback(cotangent)

  arguments = weights, problem.x, problem.states, problem.lengths
  if training:
    return jitted(step, *arguments, problem.cotangent)
  return Contender(jitted(run, *arguments).run, lambda results: results[:1])


def in_jax_ext(problem: Problem, training: bool, storage: str | None = None) -> Contender:
  """With a `storage`, the weights are prepared in it."""
  layer = problem.layer

  def run(weights: Any, x: Any, states: Any, lengths: Any) -> Any:
    return layer(weights, x, states if len(states) == 2 else states[0], lengths)

  weights = layer.prepare(problem.weights, storage) if storage else problem.weights
  return _in_jax(problem, run, weights, training)


def _scan_step(w_hh: Any, b_hh: Any, state: Any, now: Any) -> Any:
  inputs, valid = now
  hidden = state[0] @ w_hh + b_hh
  if len(state) == 2:
    i, f, g, o = jnp.split(inputs + hidden, 4, -1)
    c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    new = jax.nn.sigmoid(o) * jnp.tanh(c), c
  else:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = jnp.split(inputs, 3, -1), jnp.split(hidden, 3, -1)
    n = jnp.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n)
    new = (n + jax.nn.sigmoid(x_z + h_z) * (state[0] - n),)
  if valid is None:
    return new, new[0]
  return jax.tree.map(lambda a, b: jnp.where(valid, a, b), new, state), jnp.where(valid, new[0], 0)


def in_scan(problem: Problem, training: bool) -> Contender:
  """Time-major, with the input product hoisted and the matrices transposed beforehand."""
  shape = problem.shape

  def run(parts: Any, x: Any, states: Any, lengths: Any) -> Any:
    w_ih, w_hh, b_ih, b_hh = parts
    valid = None if lengths is None else jnp.arange(shape.steps)[:, None, None] < lengths[:, None]
    x, finals = x.swapaxes(0, 1), []
    for first in range(0, len(w_ih), shape.directions):
      outputs = []
      for i in range(first, first + shape.directions):
        step, state = functools.partial(_scan_step, w_hh[i], b_hh[i]), tuple(s[i] for s in states)
        final, y = jax.lax.scan(step, state, (x @ w_ih[i] + b_ih[i], valid), reverse=i > first)
        outputs.append(y)
        finals.append(final)
      x = jnp.concatenate(outputs, -1)
    return x.swapaxes(0, 1), finals

  def transposed(parts: Any) -> Any:
    return jax.tree.map(lambda array: np.ascontiguousarray(array.T), parts)

  contender = _in_jax(problem, run, transposed(problem.parts), training)
  if not training:
    return contender
  return Contender(contender.run, lambda r: [r[0], r[1], problem.flatten(transposed(r[2]))])


def in_torch(problem: Problem, training: bool) -> Contender:
  shape, packing = problem.shape, torch.nn.utils.rnn
  module = getattr(torch.nn, problem.cell)(*problem.sizes, bidirectional=shape.directions == 2)
  parameters = list(module.requires_grad_(training).train(training).parameters())
  for position, parameter in enumerate(parameters):
    parameter.data = torch.from_numpy(problem.parts[position % 4][position // 4])

  def time_major(array: np.ndarray) -> Any:
    tensor = torch.from_numpy(array).transpose(0, 1).contiguous()
    if problem.lengths is None:
      return tensor
    return packing.pack_padded_sequence(tensor, problem.lengths.tolist(), enforce_sorted=False)

  def dense(value: Any) -> torch.Tensor:
    return value if problem.lengths is None else value.data

  x, cotangent = time_major(problem.x), dense(time_major(problem.cotangent))
  dense(x).requires_grad_(training)
  states = tuple(map(torch.from_numpy, problem.states))

  def run() -> list[torch.Tensor]:
    y = dense(module(x, states if len(states) == 2 else states[0])[0])
    return [y, *torch.autograd.grad(y, [dense(x), *parameters], cotangent)] if training else [y]

  def batch_major(tensor: torch.Tensor) -> torch.Tensor:
    if problem.lengths is not None:
      tensor = packing.pad_packed_sequence(x._replace(data=tensor))[0]
    return tensor.detach().transpose(0, 1)

  def arrays(results: list[torch.Tensor]) -> list[Any]:
    parts = [dict(enumerate(x.numpy() for x in results[2 + kind :: 4])) for kind in range(4)]
    return [*map(batch_major, results[:2]), *([problem.flatten(parts)] if training else [])]

  return Contender(run, arrays)


def in_onnx(problem: Problem, int8: bool = False) -> Contender:
  """The weights are constants of the graph, so that ONNX Runtime packs them only once.

  Its int8 LSTM rounds the activations to 8 bits too.
  """
  shape, make = problem.shape, onnx.helper.make_node
  order = [0, 3, 1, 2] if problem.cell == "LSTM" else [1, 0, 2]
  options = {} if problem.cell == "LSTM" else {"linear_before_reset": 1}
  options.update(
    hidden_size=shape.hidden, direction=("forward", "bidirectional")[shape.directions - 1]
  )
  feed = {"x0": problem.x.swapaxes(0, 1).copy()}
  if problem.lengths is not None:
    feed["lengths"] = problem.lengths
  nodes, constants, finals = [], {"flat": np.int64([shape.steps, shape.batch, -1])}, []
  for layer in range(shape.layers):
    own = range(layer * shape.directions, (layer + 1) * shape.directions)
    w_ih, w_hh, b_ih, b_hh = (
      np.stack(
        [np.concatenate([np.split(part[i], len(order))[gate] for gate in order]) for i in own]
      )
      for part in problem.parts
    )
    weights = {f"W{layer}": w_ih, f"R{layer}": w_hh, f"B{layer}": np.hstack([b_ih, b_hh])}
    states = {f"state{layer}_{i}": state[own] for i, state in enumerate(problem.states)}
    constants.update(weights)
    feed.update(states)
    names = [f"x{layer}", *weights, "lengths" * ("lengths" in feed), *states]
    finals += [f"final_{name}" for name in states]
    operator = problem.cell
    if int8:
      operator, options["domain"] = "DynamicQuantizeLSTM", "com.microsoft"
      names.append("")  # No peepholes.
      for name in (f"W{layer}", f"R{layer}"):
        scales = np.abs(weights[name]).max(2) / 63  # Without VNNI, 8 bits overflow its sums.
        constants[name] = np.round(weights[name] / scales[..., None]).astype(np.int8).mT.copy()
        extra = {f"{name}_scale": scales, f"{name}_zero": np.zeros_like(scales, np.int8)}
        constants.update(extra)
        names += extra
    nodes += [
      make(operator, names, [f"y{layer}", *finals[-len(states) :]], **options),
      make("Transpose", [f"y{layer}"], [f"t{layer}"], perm=[0, 2, 1, 3]),
      make("Reshape", [f"t{layer}", "flat"], [f"x{layer + 1}"]),
    ]
  session = onnx_peer.session(nodes, feed, [f"x{shape.layers}", *finals], constants)
  return Contender(lambda: session.run(None, feed), lambda results: [results[0].swapaxes(0, 1)])


def contenders(problem: Problem, training: bool) -> dict[str, Contender]:
  everyone = {OURS: in_jax_ext(problem, training), "PyTorch": in_torch(problem, training)}
  if not training:
    everyone["ONNX Runtime"] = in_onnx(problem)
  return {**everyone, "lax.scan": in_scan(problem, training)}
