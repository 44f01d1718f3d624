"""Prepared matrices, and the functions that make them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_ext._src import checks
from jax_ext._src.dense import quantization as quantizing
from jax_ext._src.dense import storage
from jax_ext._src.dense.pytrees import Label, Prepared, Version1, Version2, stored_pytree
from jax_ext._src.dense.quantization import Quantization
from jax_ext._src.fused import sharding
from jax_ext._src.fused.operation import Arrays


class PreparedMatrix(Prepared):
  """What a prepared matrix can do, in either version of the format."""

  outputs: int

  @property
  def shape(self) -> tuple[int, ...]:
    """That of the matrix."""
    return (*self._matrices()["panels"].shape[:-3], self._inputs(), self.outputs)

  def unpack(self) -> jax.Array:
    """The rounded matrix, in the type that it was given in or, from integers, at least float32."""
    storage.check_version(self)
    return _unpack(self._matrices(), self._quantization(), *self.shape[-2:], self._result_type())

  def columns(self, indices: ArrayLike) -> jax.Array:
    """Looks up columns of the rounded matrix, so that a tied embedding is stored only once.

    Args:
      indices: integers of any shape. Negative ones count from the end, and those out of range give
        NaN, as in :func:`jax.numpy.take`.

    Returns:
      ``(*indices.shape, inputs)``, in the type of :meth:`unpack`.

    Examples:
      >>> table = jnp.array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]])  # vocabulary, width
      >>> nn.prepare_weights(table.T).columns([2, 0]).tolist()
      [[5.0, 6.0], [1.0, 2.0]]
    """
    indices = checks.saturating_int32(checks.integer_array("indices", indices))
    arrays, settings = operands(self), (self._quantization(), *self.shape, self._result_type())
    return _columns(arrays, indices, *settings)

  def _inputs(self) -> int:
    return self._matrices()["panels"].shape[-2]

  def _result_type(self) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(self.given_type)

  def __repr__(self) -> str:
    arrays = [getattr(self, name) for name in self._ARRAYS]
    if getattr(arrays[0], "ndim", 0) < 3:  # JAX puts other things in a pytree's place.
      return f"{type(self).__name__}({', '.join(map(repr, arrays))})"
    return f"{type(self).__name__}({self.given_type}{list(self.shape)} in {self._storage()})"


@stored_pytree("jax_ext.nn")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PreparedWeights(Version1, PreparedMatrix):
  """A matrix as :func:`prepare_weights` stores it. It is a pytree, and valid on any device.

  Examples:
    >>> weights = nn.prepare_weights(jnp.array([[1.0, 0.1234]]), jnp.bfloat16)
    >>> weights.shape, weights.unpack().tolist()
    ((1, 2), [[1.0, 0.12353515625]])
  """

  _ARRAYS = "panels_v1", "scales"

  panels_v1: jax.Array  # A checkpoint keeps only the arrays' names, so this one has the version.
  scales: jax.Array | None
  outputs: int
  given_type: str
  version: int = 1
  label: Label = Label()

  def _purpose(self) -> str:
    return f"outputs {self.outputs}"


@stored_pytree("jax_ext.nn")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeights(Version2, PreparedMatrix):
  """Like :class:`PreparedWeights`, for 4 bits, groups, zero points and rounded activations.

  Examples:
    >>> nn.prepare_weights(jnp.ones((64, 100)), jnp.int4, activations=jnp.int8)
    QuantizedWeights(float32[64, 100] in int4, groups of 32, int8 activations)
  """

  _ARRAYS = "panels_v2", "scales", "zero_points"

  panels_v2: jax.Array
  scales: jax.Array
  zero_points: jax.Array | None
  inputs: int
  outputs: int
  given_type: str
  bits: int
  group_size: int | None
  activations: str | None
  version: int = 2
  label: Label = Label()

  def _inputs(self) -> int:
    return self.inputs

  def _purpose(self) -> str:
    return f"inputs {self.inputs}, outputs {self.outputs}"


def operands(weights: PreparedMatrix) -> Arrays:
  """The arrays of one matrix, checked."""
  storage.check_version(weights)
  shapes = storage.shapes(weights._inputs(), weights.outputs, weights._quantization())
  return storage.operands(weights, *shapes)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _unpack(
  arrays: Arrays, quantization: Quantization | None, inputs: int, outputs: int, dtype: np.dtype
) -> jax.Array:
  return storage.Matrix(arrays, quantization, inputs, outputs).unpack(dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _columns(
  arrays: Arrays,
  indices: jax.Array,
  quantization: Quantization | None,
  inputs: int,
  outputs: int,
  dtype: np.dtype,
) -> jax.Array:
  if outputs == 0:
    raise ValueError("weights: expected at least one column to look up, got none")
  matrix = storage.Matrix(jax.tree.map(storage.frozen, arrays), quantization, inputs, outputs)
  indices = jnp.where(indices < 0, indices + outputs, indices)
  inside = (indices >= 0) & (indices < outputs)
  columns = matrix.columns(jnp.where(inside, indices, 0), dtype)
  return jnp.where(inside[..., None], columns, jnp.nan)


_pack = jax.jit(storage.pack, static_argnums=1)


def _quantized_weights(
  arrays: Arrays,
  shape: tuple[int, ...],
  given: np.dtype,
  quantization: Quantization,
  activations: str | None,
) -> QuantizedWeights:
  stored = arrays["panels"], arrays["scales"], arrays.get("zero_points")
  settings = quantization.bits, quantization.group_size, activations
  return QuantizedWeights(*stored, shape[-2], shape[-1], given.name, *settings)


def prepare_weights(
  matrix: ArrayLike,
  dtype: DTypeLike | None = None,
  *,
  activations: DTypeLike | None = None,
  group_size: int | None = None,
) -> PreparedWeights | QuantizedWeights:
  """Packs a matrix once for :func:`linear`, in fewer bits if asked.

  Args:
    matrix: ``(inputs, outputs)``. Leading axes stack layers, for :func:`jax.lax.scan` or
      :func:`jax.vmap` to take apart.
    dtype: the storage: None for the matrix's own type, float32, bfloat16, float16, int8 or int4.
      Values that it cannot hold raise ``ValueError``; where the matrix is traced, the outputs that
      they feed are NaN instead. With None, a float8 matrix is stored in bfloat16, which holds it
      exactly.
    activations: int8, to round each row of activations as it comes and multiply in integers. It
      needs integer storage. With None they are not rounded.
    group_size: for integer storage, how many inputs of a column share a scale: a multiple of 16.
      None means 32 for int4, and the whole column for int8.

  Returns:
    The prepared weights. Their ``unpack()`` gives the rounded matrix.

  Examples:
    >>> nn.prepare_weights(jnp.ones((576, 1536)), jnp.int8)
    PreparedWeights(float32[576, 1536] in int8)
  """
  matrix = checks.floating_array("matrix", matrix)
  if matrix.ndim < 2:
    raise ValueError(f"matrix: expected shape (inputs, outputs), got {matrix.shape}")
  asked = storage.checked(matrix.dtype, dtype, activations, group_size)
  arrays, fits = _pack(matrix, asked._replace(activations=None))
  storage.check_fits("matrix", fits, asked.dtype)
  if asked.quantization:
    settings = asked.quantization, asked.activations
    return _quantized_weights(arrays, matrix.shape, matrix.dtype, *settings)
  scales, outputs = arrays.get("scales"), matrix.shape[-1]
  return PreparedWeights(arrays["panels"], scales, outputs, matrix.dtype.name)


@functools.partial(jax.jit, static_argnums=3)
def _pack_integers(
  integers: jax.Array, scales: jax.Array, zero_points: jax.Array | None, quantization: Quantization
) -> tuple[Arrays, jax.Array]:
  *leading, inputs, outputs = integers.shape

  def by_output(array: jax.Array) -> jax.Array:
    if quantization.group_size is None and 0 < array.ndim < integers.ndim:
      array = array[..., None, :]
    whole = jnp.broadcast_to(array, (*leading, quantization.groups(inputs), outputs))
    return sharding.gathered(whole, [-2]).mT

  scale_type = scales.dtype if scales.dtype.name in storage.SCALE_TYPES else np.float32
  quantized, fits = quantizing.from_integers(
    sharding.gathered(integers, [-2]).mT,
    by_output(scales.astype(scale_type)),
    None if zero_points is None else by_output(zero_points),
    quantization.bits,
  )
  return storage.pack_quantized(quantized, quantization), fits


def _check_group_shape(
  name: str, array: jax.Array, shape: tuple[int, ...], quantization: Quantization
) -> None:
  *leading, inputs, outputs = shape
  for_columns = quantization.group_size is None and array.shape == (*leading, outputs)
  if array.ndim > 0 and not for_columns:
    meaning = "groups, outputs; with several groups, give group_size"
    checks.has_shape(name, array, (*leading, quantization.groups(inputs), outputs), meaning)


def _integers(name: str, value: ArrayLike) -> jax.Array:
  array = checks.integer_array(name, value)
  return (
    checks.as_array(name, array) if array.itemsize == 1 else checks.saturating_int32(array, 999)
  )


def prepare_quantized(
  integers: ArrayLike,
  scales: ArrayLike,
  zero_points: ArrayLike | None = None,
  *,
  bits: int | None = None,
  group_size: int | None = None,
  activations: DTypeLike | None = None,
) -> QuantizedWeights:
  """Packs a matrix that is already quantized, without rounding it again.

  Each weight is ``(integer - zero point) * scale``.

  Args:
    integers: ``(inputs, outputs)``, with one weight in each element. Leading axes stack layers.
      They may be signed or unsigned, and must fit in ``bits``. If they do not, it raises
      ``ValueError``; where they are traced, the results are NaN instead.
    scales: ``(groups, outputs)``. Without ``group_size``, also ``(outputs,)`` or one number.
      Results have the type that they would have with a matrix of this one.
    zero_points: integers with one of those shapes, or None for 0. Unsigned weights need them,
      because formats disagree about their default.
    bits: 4 or 8. None means 4 for the types int4 and uint4, and otherwise 8.
    group_size: how many inputs share a scale: a multiple of 16, or None for all. The last group may
      be shorter.
    activations: as in :func:`prepare_weights`.

  Returns:
    The prepared weights.

  Examples:
    >>> integers = jnp.array([[0, 15], [8, 9]], jnp.uint8)
    >>> nn.prepare_quantized(integers, jnp.array([0.5, 2.0]), 8, bits=4).unpack().tolist()
    [[-4.0, 14.0], [0.0, 2.0]]
  """
  given_type = checks.integer_array("integers", integers).dtype
  integers, scales = _integers("integers", integers), checks.floating_array("scales", scales)
  if integers.ndim < 2:
    raise ValueError(f"integers: expected shape (inputs, outputs), got {integers.shape}")
  if bits is None:
    bits = 4 if jnp.iinfo(given_type).bits <= 4 else 8
  if (bits := checks.integer("bits", bits)) not in (4, 8):
    raise ValueError(f"bits: expected 4 or 8, got {bits}")
  quantization = Quantization(bits, storage.checked_group_size(group_size))
  rounded = storage.checked_activations(activations)
  _check_group_shape("scales", scales, integers.shape, quantization)
  if zero_points is not None:
    zero_points = _integers("zero_points", zero_points)
    _check_group_shape("zero_points", zero_points, integers.shape, quantization)
  elif jnp.issubdtype(given_type, jnp.unsignedinteger):
    raise ValueError(
      f"zero_points: expected them for {given_type} integers, such as 0 or {quantization.middle}, "
      "got None"
    )
  arrays, fits = _pack_integers(integers, scales, zero_points, quantization)
  if not isinstance(fits, jax.core.Tracer) and not checks.on_host(fits):
    middle, values = quantization.middle, np.asarray(checks.on_host(integers), np.int32)
    allowed = f"values from {-middle} to {middle - 1}"
    if zero_points is not None:
      allowed += f" or from 0 to {2 * middle - 1}, with zero points of the same kind"
    raise ValueError(f"integers: expected {allowed}, got {values.min()} to {values.max()}")
  return _quantized_weights(arrays, integers.shape, scales.dtype, quantization, rounded)
