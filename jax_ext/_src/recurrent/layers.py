"""The short form: frozen descriptions of a stack, which make its weights and run it."""

import abc
import dataclasses
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Generic, Literal, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_ext._src import checks
from jax_ext._src.dense import storage
from jax_ext._src.fused.precision import in_force
from jax_ext._src.nn.promotion import common_type, compute_type
from jax_ext._src.recurrent import cells, initialization, prepared, run, scan
from jax_ext._src.recurrent.call import StackCall
from jax_ext._src.recurrent.initialization import Initializer
from jax_ext._src.recurrent.layout import Layout
from jax_ext._src.recurrent.prepared import PreparedLayers, PreparedStack, QuantizedLayers
from jax_ext._src.recurrent.problem import Problem
from jax_ext._src.recurrent.stack_weights import StackWeights, Weights

Implementation = Literal["xla", "cpu", "cuda", "cudnn", "cudnn_float32", "miopen"]
Nonlinearity = Literal["tanh", "relu"]
InitialState = ArrayLike | Sequence[ArrayLike | None] | None
State = TypeVar("State")

_ELMAN_CELLS = {"tanh": cells.ELMAN_TANH, "relu": cells.ELMAN_RELU}


@dataclasses.dataclass(frozen=True)
class Layers(abc.ABC, Generic[State]):
  input_size: int
  hidden_size: int
  num_layers: int = 1
  _: dataclasses.KW_ONLY
  bidirectional: bool = False
  dropout: float = 0.0
  bias: bool = True
  reverse: bool = False
  precision: jax.lax.PrecisionLike = None
  implementation: Implementation | None = None

  def __post_init__(self) -> None:
    one_layer = layout_of(self).num_layers == 1
    if one_layer and isinstance(self.dropout, numbers.Real) and self.dropout:
      message = f"dropout={self.dropout} has no effect: it drops between layers, and there is one."
      warnings.warn(message, stacklevel=3)

  @abc.abstractmethod
  def _cell(self) -> cells.Cell: ...

  @property
  def num_params(self) -> int:
    """The length of the flat weights."""
    return layout_of(self).size

  def init(
    self,
    key: jax.Array,
    dtype: DTypeLike = jnp.float32,
    *,
    input_init: Initializer | None = None,
    recurrent_init: Initializer | None = None,
    bias_init: Initializer | None = None,
    forget_bias: float | None = None,
  ) -> jax.Array:
    """Draws weights. What has no initializer is uniform within ``1 / sqrt(hidden_size)`` of 0.

    Args:
      key: a random key.
      dtype: a floating type.
      input_init: for the input matrices. As in Flax, it is called for each gate, with the shape
        ``(inputs, hidden_size)``.
      recurrent_init: the same for the recurrent matrices, such as ``initializers.orthogonal()``.
      bias_init: the same for the biases.
      forget_bias: the sum of the two biases of an LSTM's forget gate, or of a GRU's update gate.

    Returns:
      Flat weights, which :meth:`unpack` names.
    """
    by_kind = {"W_ih": input_init, "W_hh": recurrent_init, "b_ih": bias_init, "b_hh": bias_init}
    return initialization.weights(layout_of(self), key, dtype, by_kind, forget_bias)

  def unpack(self, weights: Weights) -> dict[str, jax.Array]:
    """Takes weights apart, for optimizers and checkpoints that work array by array.

    Args:
      weights: flat, prepared, or already a dict.

    Returns:
      The matrices and biases, with PyTorch's names and shapes: ``weight_ih_l0``, ``bias_hh_l1``,
      ``weight_hh_l0_reverse`` and so on.
    """
    return layout_of(self).named(self._unprepared(weights))

  def pack(self, weights: Weights) -> jax.Array:
    """The inverse of :meth:`unpack`.

    Args:
      weights: a dict, prepared, or already flat.

    Returns:
      The flat weights.
    """
    return layout_of(self).flat(self._unprepared(weights))

  def prepare(
    self,
    weights: Weights,
    dtype: DTypeLike | None = None,
    *,
    activations: DTypeLike | None = None,
    group_size: int | None = None,
  ) -> PreparedLayers | QuantizedLayers:
    """Packs weights once for inference, in fewer bits if asked.

    A call or a step takes the result in their place, and gives what it would on the rounded
    weights, which :meth:`unpack` gives back. Derivatives reach the inputs and states alone.

    Args:
      weights: flat, or a dict.
      dtype: the storage of the matrices, as in :func:`jax_ext.nn.prepare_weights`: None for their
        own type, float32, bfloat16, float16, int8 or int4. The biases stay as they are.
      activations: int8, to round the inputs and the state for each product, and multiply in
        integers. The state itself stays in float32.
      group_size: how many inputs share a scale, as in :func:`jax_ext.nn.prepare_weights`.

    Returns:
      The prepared weights, for layers of this cell and these sizes.
    """
    flat = self.pack(weights)
    asked = storage.checked(flat.dtype, dtype, activations, group_size)
    return prepared.prepare(self._cell(), layout_of(self), flat, asked)

  def _unprepared(self, weights: Weights) -> ArrayLike | Mapping[str, ArrayLike]:
    if not isinstance(weights, PreparedStack):
      return weights
    dtype = jax.dtypes.canonicalize_dtype(weights.given_type)
    return weights_of(self, weights).flat(dtype).arrays["weights"]

  def initial_state(self, batch: int, dtype: DTypeLike = jnp.float32) -> State:
    """The state that None stands for, to carry through a loop over :meth:`step`.

    Args:
      batch: the number of sequences.
      dtype: that of the inputs and weights. For a 16-bit type the state is float32.

    Returns:
      Zeros of shape ``(layers * directions, batch, width)``: ``h``, or an LSTM's ``(h, c)``.
    """
    batch = batch if checks.is_symbolic(batch) else checks.integer("batch", batch, minimum=0)
    shapes = (layout_of(self).state_shape(state, batch) for state in self._cell().states)
    return self._as_state([jnp.zeros(shape, compute_type(dtype)) for shape in shapes])

  def __call__(
    self,
    weights: Weights,
    x: ArrayLike,
    state: InitialState = None,
    lengths: ArrayLike | None = None,
    *,
    resets: ArrayLike | None = None,
    dropout_key: jax.Array | None = None,
    deterministic: bool = False,
  ) -> tuple[jax.Array, State]:
    """Runs the stack over a batch of sequences. :func:`lstm` has the shapes and the details.

    A 16-bit layer gives 16-bit outputs and a float32 state, so that calls on consecutive chunks
    equal one call on the whole sequence. Only a state that is given in 16 bits comes back in them.

    Args:
      weights: a dict, as :meth:`unpack` gives; flat, as :meth:`init` does; or from :meth:`prepare`.
      x: ``(batch, time, input_size)``.
      state: the initial state, or None for zeros.
      lengths: how many steps of each sequence are valid.
      resets: where new episodes start.
      dropout_key: a random key; needed if anything is to be dropped.
      deterministic: whether to leave dropout out, as for evaluation.

    Returns:
      The last layer's outputs, and the final state.
    """
    call = StackCall(
      weights_of(self, weights),
      x,
      self._separate_states(state),
      lengths=lengths,
      resets=resets,
      dropout_key=dropout_key,
      deterministic=deterministic,
      lengths_name="lengths",
    )
    y, finals = apply(self, call)
    return y, self._as_state(finals)

  def step(
    self,
    weights: Weights,
    x: ArrayLike,
    state: InitialState = None,
    *,
    resets: ArrayLike | None = None,
    dropout_key: jax.Array | None = None,
    deterministic: bool = False,
  ) -> tuple[jax.Array, State]:
    """Runs the stack on one frame. The state of a 16-bit layer stays in float32.

    Args:
      weights, state, dropout_key, deterministic: as in a call.
      x: ``(batch, input_size)``.
      resets: ``(batch,)`` booleans. Where one is true, the state is zeroed before the step.

    Returns:
      The last layer's output, ``(batch, width)``, in the common type of ``x`` and the weights; and
      the next state.
    """
    layout, x = layout_of(self), checks.floating_array("x", x)
    if layout.bidirectional:
      raise ValueError("bidirectional: expected False, as a step sees no later frame, got True")
    if checks.flag("reverse", self.reverse):
      raise ValueError("reverse: expected False, as a step sees no later frame, got True")
    if x.ndim != 2 or x.shape[1] != layout.input_size:
      raise ValueError(f"x: expected shape (batch, {layout.input_size}), got {x.shape}")
    if resets is not None:
      resets = checks.boolean_array("resets", resets)
      checks.has_shape("resets", resets, x.shape[:1], "batch")
      resets = resets[:, None]
    call = StackCall(
      weights_of(self, weights),
      x[:, None],
      self._separate_states(state),
      resets=resets,
      dropout_key=dropout_key,
      deterministic=deterministic,
      wide_results=True,
    )
    y, finals = apply(self, call)
    return y[:, 0].astype(common_type(x, *call.weights.for_promotion())), self._as_state(finals)

  def _separate_states(self, state: InitialState) -> Sequence[ArrayLike | None]:
    """An entry for each of the cell's states."""
    if not self._cell().has_memory:
      return (cast("ArrayLike | None", state),)
    if state is None:
      return None, None
    if not (isinstance(state, (tuple, list)) and len(state) == 2):
      raise TypeError(f"state: expected a pair (h, c) or None, got {type(state).__name__}")
    return state

  def _as_state(self, states: Sequence[jax.Array]) -> State:
    return cast(State, tuple(states) if len(states) == 2 else states[0])


def layout_of(layer: Layers) -> Layout:
  sizes = layer.input_size, layer.hidden_size, layer.num_layers, layer.bidirectional
  return Layout.checked(layer._cell().gates, *sizes, getattr(layer, "proj_size", 0), layer.bias)


def weights_of(layer: Layers, weights: Weights) -> StackWeights:
  return StackWeights.from_argument(layer._cell(), layout_of(layer), weights)


def apply(layer: Layers, call: StackCall) -> tuple[jax.Array, Sequence[jax.Array]]:
  """Checks a call and runs it. Returns the outputs, and each of the cell's final states."""
  cell = layer._cell()
  operands = call.floating_operands(cell)
  dtype, state_dtype = call.result_types(operands)
  problem = Problem(
    cell=cell,
    layout=call.weights.layout,
    reverse=checks.flag("reverse", layer.reverse),
    dtype=dtype,
    state_dtype=state_dtype,
    precision=in_force(layer.precision),
    transposed_weights=call.weights.transposed,
    quantization=call.weights.quantization,
    run_length=call.weights.run_length,
  )
  implementation = run.RECURRENT.implementation(layer.implementation)
  batch, steps, _ = operands["x"].shape
  operands |= scan.checked_timing(call.lengths_name, call.lengths, call.resets, batch, steps)
  rate = 0.0
  if not checks.flag("deterministic", call.deterministic):
    rate = checks.dropout("dropout", layer.dropout, call.dropout_key)
  key = checks.random_key("dropout_key", call.dropout_key) if rate else None
  y, *finals = run.recurrent_layers(implementation, problem, rate, operands, key)
  return y, finals


@dataclasses.dataclass(frozen=True, kw_only=True)
class LSTM(Layers[tuple[jax.Array, jax.Array]]):
  """A stack of LSTM layers, whose state is the pair ``(h, c)``.

  The fields mean what the arguments of :func:`lstm` do.

  Examples:
    >>> layer = rnn.LSTM(3, 5, num_layers=2)
    >>> y, (h, c) = layer(layer.init(jax.random.key(0)), jnp.ones((4, 7, 3)))
    >>> y.shape, h.shape
    ((4, 7, 5), (2, 4, 5))
  """

  proj_size: int = 0

  def _cell(self) -> cells.Cell:
    return cells.PROJECTED_LSTM if self.proj_size else cells.LSTM


@dataclasses.dataclass(frozen=True, kw_only=True)
class GRU(Layers[jax.Array]):
  """A stack of GRU layers, whose state is ``h``.

  The fields mean what the arguments of :func:`gru` do.

  Examples:
    >>> layer = rnn.GRU(3, 5, bidirectional=True)
    >>> y, h = layer(layer.init(jax.random.key(0)), jnp.ones((4, 7, 3)), lengths=[7, 2, 0, 5])
    >>> y.shape, h.shape
    ((4, 7, 10), (2, 4, 5))
  """

  reset_after: bool = True

  def _cell(self) -> cells.Cell:
    return cells.GRU if checks.flag("reset_after", self.reset_after) else cells.GRU_RESET_BEFORE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Elman(Layers[jax.Array]):
  """A stack of Elman layers, whose state is ``h``.

  The fields mean what the arguments of :func:`elman` do.

  Examples:
    >>> layer = rnn.Elman(3, 5, nonlinearity="relu")
    >>> layer(layer.init(jax.random.key(0)), jnp.ones((4, 7, 3)))[0].shape
    (4, 7, 5)
  """

  nonlinearity: Nonlinearity = "tanh"

  def _cell(self) -> cells.Cell:
    return _ELMAN_CELLS[checks.choice("nonlinearity", self.nonlinearity, tuple(_ELMAN_CELLS))]
