"""Recurrent layers in `cliffs`, beside scans that are written by hand and the frameworks' own."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import jax_ext.equinox
import jax_ext.flax
from benchmarks.settings import Settings
from benchmarks.suites.cliffs.case import Arrays, Case, Function
from benchmarks.timing import PyTree
from jax_ext import rnn


class Shape(NamedTuple):
  cell: str
  batch: int
  steps: int
  inputs: int
  units: int
  models: int = 0  # How many sets of weights are mapped over.

  def __str__(self) -> str:
    sizes = f"{self.cell} {self.batch:,} × {self.steps:,}, {self.inputs} → {self.units}"
    return f"{sizes}, {self.models:,} models" if self.models else sizes


FAR_ENDS = (
  Shape("LSTM", 100_000, 2, 1, 1),
  Shape("GRU", 20_000, 4, 4, 8),
  Shape("Elman", 100_000, 2, 2, 2),
  Shape("LSTM", 1, 5000, 1, 1),
  Shape("LSTM", 16, 64, 64, 128),
  Shape("LSTM", 1, 50, 32, 64),
  Shape("GRU", 1, 2, 512, 512),
  Shape("GRU", 64, 20, 1000, 2),
  Shape("LSTM", 1, 10, 4, 8, 4000),
  Shape("GRU", 4, 3, 1, 1, 5000),
  Shape("GRU", 1, 8, 16, 32, 1000),
)
ONE_STEP = (
  Shape("LSTM", 1, 1, 8, 16),
  Shape("GRU", 1, 1, 64, 128),
  Shape("LSTM", 16, 1, 64, 256),
  Shape("GRU", 100_000, 1, 4, 4),
  Shape("GRU", 1, 1, 16, 32, 2000),
  Shape("LSTM", 1, 1, 32, 64, 256),
  Shape("LSTM", 8, 1, 64, 128, 16),
)
ROLLOUTS = (
  Shape("GRU", 1, 200, 4, 8),
  Shape("LSTM", 1, 100, 64, 128),
  Shape("GRU", 16, 50, 128, 128),
  Shape("LSTM", 8, 30, 64, 256),
)
DRAWN = 10


def _product(x: jax.Array, matrix: jax.Array) -> jax.Array:
  """For one row, `x @ matrix.T` would copy the matrix."""
  return jnp.einsum("...i,oi->...o", x, matrix)


def _cell(
  cell: str, w: dict[str, jax.Array], state: PyTree, inputs: jax.Array
) -> tuple[PyTree, jax.Array]:
  """`inputs` has been through `_input_term`."""
  h = state[0] if cell == "LSTM" else state
  hidden = _product(h, w["weight_hh_l0"])
  if cell == "LSTM":
    i, f, g, o = jnp.split(inputs + hidden, 4, -1)
    c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (h, c), h
  if cell == "Elman":
    h = jnp.tanh(inputs + hidden)
    return h, h
  (x_r, x_z, x_n), (r, z, n) = jnp.split(inputs, 3, -1), jnp.split(hidden + w["bias_hh_l0"], 3, -1)
  z = jax.nn.sigmoid(x_z + z)
  h = (1 - z) * jnp.tanh(x_n + jax.nn.sigmoid(x_r + r) * n) + z * h
  return h, h


def _input_term(cell: str, w: dict[str, jax.Array], x: jax.Array) -> jax.Array:
  bias = w["bias_ih_l0"] if cell == "GRU" else w["bias_ih_l0"] + w["bias_hh_l0"]
  return _product(x, w["weight_ih_l0"]) + bias


def _arrays(shape: Shape, flat: bool) -> tuple[rnn.LSTM | rnn.GRU | rnn.Elman, Arrays]:
  """A layer; and its weights, inputs and state."""
  random = np.random.default_rng(0)
  mapped = (shape.models,) if shape.models else ()
  layer = getattr(rnn, shape.cell)(shape.inputs, shape.units)

  def draw(like: jax.ShapeDtypeStruct, bound: float = 1) -> np.ndarray:
    return random.uniform(-bound, bound, mapped + like.shape).astype(np.float32)

  weights = jax.ShapeDtypeStruct((layer.num_params,), np.float32)
  weights = weights if flat else jax.eval_shape(layer.unpack, weights)
  weights = jax.tree.map(lambda like: draw(like, (shape.inputs + shape.units) ** -0.5), weights)
  x = draw(jax.ShapeDtypeStruct(shape[1:4], np.float32))
  state = jax.tree.map(draw, jax.eval_shape(lambda: layer.initial_state(shape.batch)))
  return layer, (weights, x, state)


def _case(shape: Shape, flat: bool = False, rollout: bool = False) -> Case:
  """A rollout's input depends on its last output, so no product can leave the loop."""
  layer, arrays = _arrays(shape, flat)

  def stepped(step: Function, x: jax.Array, state: PyTree) -> PyTree:
    if not rollout:
      return step(state, x[:, 0])

    def act(carry: PyTree, x: jax.Array) -> PyTree:
      state, y = step(carry[0], x + carry[1])
      return (state, y[:, :1]), y

    return jax.lax.scan(act, (state, x[:, 0, :1]), x.swapaxes(0, 1))[1]

  def ours(weights: PyTree, x: jax.Array, state: PyTree) -> PyTree:
    if rollout or shape.steps == 1:
      return stepped(lambda state, x: layer.step(weights, x, state)[::-1], x, state)
    return layer(weights, x, state)[::-1]

  def plain(weights: PyTree, x: jax.Array, state: PyTree) -> PyTree:
    w, state = layer.unpack(weights), jax.tree.map(lambda x: x[0], state)
    cell, term = (functools.partial(f, shape.cell, w) for f in (_cell, _input_term))
    if rollout:
      return stepped(lambda state, x: cell(state, term(x)), x, state)
    if shape.steps == 1:
      state, y = cell(state, term(x[:, 0]))
    else:
      state, y = jax.lax.scan(cell, state, term(x.swapaxes(0, 1)))
      y = y.swapaxes(0, 1)
    return jax.tree.map(lambda x: x[None], state), y

  both = [jax.vmap(f) if shape.models else f for f in (ours, plain)]
  name = str(shape)
  if rollout:
    name += ", step by step"
  if flat:
    name += ", flat"
  return Case(name, both[0], both[1:], arrays)


def _equinox_step(cell: eqx.nn.GRUCell, h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
  h = cell(x, h)
  return h, h


def _through_adapters(batch: int, steps: int) -> Iterator[Case]:
  """Two layers of 128, beside the framework's own layers."""
  x = np.random.default_rng(0).standard_normal((batch, steps, 128), np.float32)
  key = jax.random.key(0)
  carry = np.float32(0.5 * x[:, 0])

  def in_nnx(kind: type) -> tuple[Function, PyTree]:
    layers = [kind(nnx.OptimizedLSTMCell(128, 128, rngs=nnx.Rngs(i))) for i in range(2)]
    graph, parameters, rest = nnx.split(nnx.List(layers), nnx.Param, ...)

    def run(parameters: PyTree, x: jax.Array, h: jax.Array) -> jax.Array:
      for layer in nnx.merge(graph, parameters, rest, copy=True):
        x = layer(x, initial_carry=(h, h))
      return x

    return run, parameters

  def in_linen(kind: type) -> tuple[Function, PyTree]:
    layer = kind(linen.GRUCell(128))

    def run(variables: PyTree, x: jax.Array, h: jax.Array) -> jax.Array:
      return functools.reduce(lambda x, own: layer.apply(own, x, initial_carry=h), variables, x)

    return run, [jax.jit(layer.init)(own, x) for own in jax.random.split(key)]

  def in_equinox(fused: bool) -> tuple[Function, PyTree]:
    def run(cells: PyTree, x: jax.Array, h: jax.Array) -> jax.Array:
      for cell in cells:
        if fused:
          x = jax_ext.equinox.RNN(cell)(x, h)[0]
        else:
          x = jax.lax.scan(functools.partial(_equinox_step, cell), h, x)[1]
      return x

    cells = [eqx.nn.GRUCell(128, 128, key=own) for own in jax.random.split(key)]
    return jax.vmap(run, (None, 0, 0)), cells

  for name, make, kinds in (
    ("NnxRNN", in_nnx, (jax_ext.flax.NnxRNN, nnx.RNN)),
    ("LinenRNN", in_linen, (jax_ext.flax.LinenRNN, linen.RNN)),
    ("Equinox's RNN", in_equinox, (True, False)),
  ):
    (ours, parameters), (plain, _) = map(make, kinds)
    yield Case(f"{name}, {batch} × {steps}", ours, [plain], (parameters, x, carry))


def _drawn(random: np.random.Generator) -> Shape:
  """Small layers, in a batch or a set of models that makes some milliseconds of work."""
  steps, inputs, units = (round(top ** random.random()) for top in (30, 64, 64))
  cell, count = random.choice(["LSTM", "GRU", "Elman"]), 100_000 // (steps * units + inputs)
  if random.integers(3):
    return Shape(cell, round(count ** random.uniform(0.5, 1)), steps, inputs, units)
  return Shape(cell, 1, steps, inputs, units, min(count, 2000))


def cases(settings: Settings) -> Iterator[Case]:
  if settings.tiny:
    yield _case(Shape("GRU", 2, 3, 2, 4), rollout=True)
    yield _case(Shape("LSTM", 2, 1, 2, 4), flat=True)
    yield _case(Shape("Elman", 2, 3, 2, 4, models=2))
    yield _case(Shape("Elman", 1, 1, 2, 4))
    yield from (case._replace(modes=["value"]) for case in _through_adapters(1, 2))
    return
  random = np.random.default_rng(0)
  yield from map(_case, (*FAR_ENDS, *(_drawn(random) for _ in range(DRAWN))))
  for flat in (False, True):
    yield from (_case(shape, flat) for shape in ONE_STEP)
    yield from (_case(shape, flat, rollout=True) for shape in ROLLOUTS)
  for batch, steps in ((1, 1), (16, 1), (1, 8), (1, 40), (4, 2)):
    yield from _through_adapters(batch, steps)
