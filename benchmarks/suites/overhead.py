"""Calls so small that their fixed cost is nearly all, beside plain JAX.

A step takes a state and returns the next, as it does in decoding. The plain step is written by
hand, on matrices that have been unpacked beforehand, in the faster of their two layouts.
"""

import functools
import statistics
from collections.abc import Callable, Iterator

import jax
import numpy as np

from benchmarks import report, timing
from benchmarks.peers import plain_jax
from benchmarks.progress import progress
from benchmarks.settings import Settings
from benchmarks.timing import Contender, jitted
from benchmarks.workloads.attention import Attention
from benchmarks.workloads.dense import Dense
from benchmarks.workloads.linear_recurrence import LinearRecurrence
from jax_ext import rnn

Row = tuple[str, list[Contender]]  # A name; our call, and then the plain ways.
_SECONDS_FOR_A_ROUND = 0.04

_ATTENTION = (
  Attention("attention, 4 tokens, 1 head of 8", 1, 4, 4, 1, 1, 8),
  Attention("attention, 1 query, 32 keys, 4 heads of 32", 1, 1, 32, 4, 4, 32),
)
_LAYERS = tuple(
  (cell, *sizes) for cell in ("LSTM", "GRU", "Elman") for sizes in ((8, 16), (64, 128))
)
_RECURRENCES = (
  LinearRecurrence("delta", 1, 1, (2, 16, 16)),
  LinearRecurrence("delta", 1, 1, (16, 128, 128)),
  LinearRecurrence("ssd", 1, 1, (2, 16, 16)),
  LinearRecurrence("ssd", 1, 1, (24, 128, 64)),
  LinearRecurrence("selective", 1, 1, (32, 4)),
  LinearRecurrence("selective", 1, 1, (1536, 16)),
  LinearRecurrence("diagonal", 1, 1, (16,)),
  LinearRecurrence("diagonal", 8, 1, (512,)),
)
_CONVOLUTIONS = (1, 16), (1, 1536), (16, 1536)  # The batch and the channels.
_DENSE = Dense(1, 8, 8), Dense(1, 64, 64), Dense(4, 32, 128), Dense(1, 256, 256), Dense(64, 16, 4)


def _normal(*shape: int) -> np.ndarray:
  return np.random.default_rng(0).standard_normal(shape, np.float32)


def _layer_steps(cell: str, inputs: int, units: int) -> Iterator[Row]:
  layer = getattr(rnn, cell)(inputs, units)
  flat, x = _normal(layer.num_params) * units**-0.5, _normal(1, inputs)
  state = jax.tree.map(lambda like: _normal(*like.shape), layer.initial_state(1))
  named = jax.tree.map(np.array, layer.unpack(flat))
  plain = plain_jax.layer_step(named, x, state)
  for form, weights in (("flat", flat), ("dict", named), ("prepared", layer.prepare(flat))):
    name = f"one {cell} step, {inputs} → {units}, {form}"
    yield name, [jitted(layer.step, weights, x, state), *plain]


def _stateful(
  name: str, ours: Callable[..., object], plain: Callable[..., object], *arrays: np.ndarray
) -> Row:
  """The first array is the state."""
  with_state = jitted(lambda state, *arrays: ours(*arrays, state=state), *arrays)
  return f"one step of {name}", [with_state, jitted(plain, *arrays)]


def _rows(settings: Settings) -> Iterator[Row]:
  for call in settings.pick(_ATTENTION, _ATTENTION[:1]):
    yield call.name, [call.ours(), *plain_jax.attention(call)]
  for layer in settings.pick(_LAYERS, [("Elman", 2, 4)]):
    yield from _layer_steps(*layer)
  for call in settings.pick(_RECURRENCES, _RECURRENCES[:1]):
    plain = functools.partial(plain_jax.linear_step, call.kind)
    state = _normal(call.batch, *call.state_shape)
    yield _stateful(call.name, call.function(), plain, state, *call.inputs()[0])
  for batch, channels in settings.pick(_CONVOLUTIONS, _CONVOLUTIONS[:1]):
    arrays = _normal(batch, 3, channels), _normal(batch, 1, channels), _normal(4, channels)
    name = f"convolution {batch} × 1, {channels}"
    yield _stateful(name, rnn.causal_conv, plain_jax.convolution_step, *arrays)
  for call in settings.pick(_DENSE, ()):
    yield f"`nn.linear` {call.name}", [call.ours(), *plain_jax.dense(call)]


def tables(settings: Settings) -> Iterator[str]:
  lines, seconds = [], settings.pick(settings.rounds * _SECONDS_FOR_A_ROUND, 0)
  for name, ways in progress(_rows(settings), "overhead"):
    timing.check_agreement({f"{name}, way {index}": way for index, way in enumerate(ways)}, 1e-4)
    ours, *others = map(statistics.median, timing.alternate(ways, settings.rounds, seconds))
    plain = min(others)
    lines.append([name, f"{ours * 1e6:.1f}", f"{plain * 1e6:.1f}", f"{plain / ours:.2f}×"])
  yield report.markdown(["under `jit`, µs", "jax_ext", "plain JAX", "speed-up"], lines)
