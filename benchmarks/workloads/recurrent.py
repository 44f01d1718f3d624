"""LSTM and GRU layers."""

import dataclasses
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import numpy as np

import jax_ext
from benchmarks.timing import Contender, PyTree, jitted

CELLS = "LSTM", "GRU"
# The input matrices, the recurrent matrices and their two biases, each by layer and direction.
Parts = Sequence[dict[int, np.ndarray]]
# From the weights, the inputs, the first states and the lengths, to the outputs and last states.
Layers = Callable[[PyTree, jax.Array, tuple[jax.Array, ...], jax.Array | None], PyTree]


class Inputs(NamedTuple):
  weights: np.ndarray  # Flat.
  x: np.ndarray
  states: tuple[np.ndarray, ...]
  lengths: np.ndarray | None
  cotangent: np.ndarray


@dataclasses.dataclass(frozen=True)
class Recurrent:
  name: str
  batch: int
  steps: int
  input_size: int
  hidden_size: int
  layers: int = 1
  directions: int = 1
  ragged: bool = False
  cell: str = "LSTM"
  training: bool = False
  storage: str | None = None  # If given, our weights are prepared in it.
  activations: str | None = None  # What prepared weights have them rounded to.
  dtype: str = "float32"  # Of the weights, the inputs and the cotangent.
  precision: jax.lax.PrecisionLike = None

  @property
  def sizes(self) -> tuple[int, int, int]:
    return self.input_size, self.hidden_size, self.layers

  @property
  def bidirectional(self) -> bool:
    return self.directions == 2

  def layer(self, package: ModuleType = jax_ext) -> jax_ext.rnn.LSTM | jax_ext.rnn.GRU:
    layer_class = getattr(package.rnn, self.cell)
    return layer_class(*self.sizes, bidirectional=self.bidirectional, precision=self.precision)

  def inputs(self) -> Inputs:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
      return random.standard_normal(shape, np.float32)

    x = normal(self.batch, self.steps, self.input_size)
    cotangent = normal(self.batch, self.steps, self.directions * self.hidden_size)
    state_count = 2 if self.cell == "LSTM" else 1
    states = normal(state_count, self.layers * self.directions, self.batch, self.hidden_size)
    lengths = None
    if self.ragged:
      lengths = random.integers(1, self.steps + 1, self.batch, np.int32)
      lengths[0] = self.steps
    bound = self.hidden_size**-0.5  # As `init` draws them, which XLA would have to compile.
    weights = random.uniform(-bound, bound, self.layer().num_params).astype(np.float32)
    weights, x, cotangent = (array.astype(self.dtype) for array in (weights, x, cotangent))
    return Inputs(weights, x, tuple(states), lengths, cotangent)

  def unpack(self, weights: np.ndarray) -> Parts:
    unpack = getattr(jax_ext.rnn, f"unpack_{self.cell.lower()}_weights")
    parts = jax.jit(unpack, static_argnums=(1, 2, 3, 4))(weights, *self.sizes, self.bidirectional)
    return jax.tree.map(np.array, parts)

  def pack(self, parts: Parts) -> jax.Array:
    return jax.jit(getattr(jax_ext.rnn, f"pack_{self.cell.lower()}_weights"))(*parts)

  def in_jax(self, run: Layers, weights: PyTree, inputs: Inputs) -> Contender:
    """A training step gives the outputs, and the gradients of the inputs and of `weights`."""

    def step(
      weights: PyTree,
      x: jax.Array,
      states: tuple[jax.Array, ...],
      lengths: jax.Array | None,
      cotangent: jax.Array,
    ) -> PyTree:
      y, pullback, _ = jax.vjp(lambda x, w: run(w, x, states, lengths), x, weights, has_aux=True)
      return y, *pullback(cotangent)

    arguments = weights, inputs.x, inputs.states, inputs.lengths
    if self.training:
      return jitted(step, *arguments, inputs.cotangent)
    return jitted(run, *arguments).first_result()

  def ours(self, package: ModuleType = jax_ext) -> Contender:
    layer, inputs = self.layer(package), self.inputs()

    def run(
      weights: PyTree, x: jax.Array, states: tuple[jax.Array, ...], lengths: jax.Array | None
    ) -> PyTree:
      return layer(weights, x, states if self.cell == "LSTM" else states[0], lengths)

    options = {"activations": self.activations} if self.activations else {}
    weights = inputs.weights
    if self.storage:
      weights = layer.prepare(weights, self.storage, **options)
    return self.in_jax(run, weights, inputs)

  def flops(self) -> float:
    """In the matrix products of the valid steps."""
    inputs = self.inputs()
    tokens = self.batch * self.steps if inputs.lengths is None else inputs.lengths.sum()
    matrices = jax.tree.leaves(self.unpack(inputs.weights)[:2])
    return 2.0 * tokens * sum(matrix.size for matrix in matrices) * (3 if self.training else 1)

  def memory_traffic(self) -> float:
    return 0


def _large(cell: str, batch: int, units: int) -> Recurrent:
  return Recurrent(f"{cell} {batch} × 50, 256 → {units}", batch, 50, 256, units, cell=cell)


NAMED = (
  Recurrent("stream", 1, 200, 64, 128),
  Recurrent("small", 32, 100, 32, 64, layers=2),
  Recurrent("tagger", 32, 64, 256, 256, layers=2, directions=2),
  Recurrent("lm", 20, 35, 650, 650, layers=2),
  Recurrent("speech", 8, 200, 80, 512, directions=2),
  Recurrent("ragged", 32, 64, 256, 256, layers=2, directions=2, ragged=True),
  Recurrent("one step", 1, 1, 64, 128),
)
# Their recurrent matrices take 4 to 64 MiB in float32.
LARGE = (
  _large("LSTM", 1, 512),
  _large("LSTM", 1, 1024),
  _large("GRU", 2, 1024),
  _large("LSTM", 3, 1024),
  _large("LSTM", 4, 1500),
  _large("GRU", 1, 2048),
  _large("LSTM", 4, 2048),
)
TINY = Recurrent("tiny", 2, 5, 8, 16)
TINY_RAGGED = Recurrent("ragged", 3, 5, 8, 16, layers=2, directions=2, ragged=True)
