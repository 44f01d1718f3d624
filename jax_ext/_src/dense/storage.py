"""Prepared weights: a stored format, the same on every device.

An `(inputs, outputs)` matrix is cut into panels of 16 columns, and zeros pad the last.

Version 1 is for floats, and for int8 with float activations. It gives `(panels, inputs, 16)`. In
int8, each column stands for its integers times its float32 scale.

Version 2 is for all other integers, and `Quantization` describes it. The inputs are padded to a
multiple of 16. A panel is made of lines of 64 bytes, with a word of four bytes for each column, as
the processors' dot products want. In 8 bits those are four inputs. In 4 bits, their lower halves
are four inputs and their upper halves the next four.
"""

from collections.abc import Mapping
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ext._src import checks
from jax_ext._src.dense import quantization as quantizing
from jax_ext._src.dense.pytrees import Prepared
from jax_ext._src.dense.quantization import Quantization, Quantized
from jax_ext._src.fused import sharding
from jax_ext._src.fused.operation import Arrays
from jax_ext._src.nn.promotion import compute_type, is_tiny_float

WIDTH = 16
NAMES = "panels", "scales", "zero_points"  # The arrays of a matrix, as a call's operands.
SCALE_TYPES = "float32", "bfloat16", "float16"
_TYPES = (*SCALE_TYPES, "int8", "int4")
_WORD = 4  # Bytes.
_INPUT_GRAIN = 16
_INT4_GROUP_SIZE = 32


class Storage(NamedTuple):
  """What the caller has asked for."""

  dtype: np.dtype
  quantization: Quantization | None  # For version 2.
  activations: str | None


def panel_count(outputs: int) -> int:
  return -(-outputs // WIDTH)


def _panel_shape(inputs: int, quantization: Quantization | None) -> tuple[int, int]:
  if quantization is None:
    return inputs, WIDTH
  return (inputs + -inputs % _INPUT_GRAIN) * quantization.bits // (8 * _WORD), WIDTH * _WORD


def shapes(
  inputs: int, outputs: int, quantization: Quantization | None
) -> tuple[tuple[int, ...], tuple[int, ...]]:
  """Those of a matrix's panels, and of any scales and zero points."""
  count, groups = panel_count(outputs), (quantization.groups(inputs),) if quantization else ()
  return (count, *_panel_shape(inputs, quantization)), (count, *groups, WIDTH)


def exact_type(given: np.dtype) -> np.dtype:
  """The narrowest type that the kernels read and that holds every value of the given one."""
  return jnp.dtype(jnp.bfloat16) if is_tiny_float(given) else given


def _type_name(dtype: DTypeLike) -> str:
  try:
    return jnp.dtype(dtype).name
  except TypeError:
    return repr(dtype)


def checked_activations(activations: DTypeLike | None) -> str | None:
  if activations is not None and (name := _type_name(activations)) != "int8":
    raise ValueError(f"activations: expected None or int8, got {name}")
  return None if activations is None else "int8"


def checked_group_size(group_size: int | None) -> int | None:
  if group_size is None:
    return None
  group_size = checks.integer("group_size", group_size, minimum=1)
  if group_size % _INPUT_GRAIN or group_size > checks.INT32_MAX:
    raise ValueError(f"group_size: expected a multiple of 16 below 2**31, got {group_size}")
  return group_size


def checked(
  given: np.dtype, dtype: DTypeLike | None, activations: DTypeLike | None, group_size: int | None
) -> Storage:
  """The storage that these arguments ask for, for a matrix of the `given` type."""
  name = given.name if dtype is None else _type_name(dtype)
  if name not in (*_TYPES, given.name):
    raise ValueError(f"dtype: expected None, {', '.join(_TYPES[:-1])} or int4, got {name}")
  rounded, group_size = checked_activations(activations), checked_group_size(group_size)
  quantization = None
  if name == "int4":
    quantization = Quantization(4, group_size or _INT4_GROUP_SIZE)
  elif rounded or group_size:
    if name != "int8":
      argument = "activations" if rounded else "group_size"
      raise ValueError(f"dtype: expected int8 or int4, as {argument} is given, got {name}")
    quantization = Quantization(8, group_size)
  return Storage(exact_type(jnp.dtype(name)), quantization, rounded)


# Packing.


def _in_panels(matrix: jax.Array) -> jax.Array:
  """From `(..., rows, outputs)` to `(..., panels, rows, 16)`."""
  *leading, rows, outputs = matrix.shape
  if outputs % (WIDTH * sharding.shards_along(matrix, -1)):  # A shard must have whole panels.
    matrix = sharding.gathered(matrix, [-1])
  if padding := -outputs % WIDTH:
    matrix = jnp.pad(matrix, [(0, 0)] * (matrix.ndim - 1) + [(0, padding)])
  return matrix.reshape(*leading, rows, panel_count(outputs), WIDTH).swapaxes(-2, -3)


def pack(matrix: jax.Array, storage: Storage) -> tuple[Arrays, jax.Array]:
  """The arrays by their `NAMES`, and whether the storage can hold the matrix."""
  if storage.quantization:
    quantized, finite = quantizing.quantize(
      sharding.gathered(matrix, [-2]).mT, storage.quantization
    )
    return pack_quantized(quantized, storage.quantization), finite
  panels = _in_panels(matrix)
  if storage.dtype != np.int8:
    rounded = panels.astype(storage.dtype)
    # Under a transformation nothing can be raised. Infinity would saturate a gate, and so hide.
    overflows = jnp.isfinite(panels) & ~jnp.isfinite(rounded)
    return {"panels": jnp.where(overflows, jnp.nan, rounded)}, ~overflows.any()
  panels = panels.astype(jnp.float32)
  finite = jnp.isfinite(panels).all(-2)
  # For the same reason, a column that is not finite must give NaN.
  scales = jnp.abs(panels).max(-2, initial=0) / 127 / finite.astype(jnp.float32)
  integers = jnp.round(panels / jnp.where(scales > 0, scales, 1)[..., None, :])
  return {"panels": integers.clip(-127, 127).astype(np.int8), "scales": scales}, finite.all()


def pack_quantized(quantized: Quantized, quantization: Quantization) -> Arrays:
  *leading, outputs, inputs = quantized.integers.shape
  lines, line_bytes = _panel_shape(inputs, quantization)
  padding = [(0, 0)] * (len(leading) + 1) + [(0, -inputs % _INPUT_GRAIN)]
  integers = jnp.pad(quantized.integers, padding)
  if quantization.bits == 4:
    halves = integers.reshape(*leading, outputs, lines, 2, _WORD)
    integers = halves[..., 0, :] | halves[..., 1, :] << 4
  panels = _in_panels(integers.reshape(*leading, outputs, lines * _WORD).mT)
  words = panels.reshape(*panels.shape[:-2], lines, _WORD, WIDTH).mT
  arrays = {"panels": words.reshape(*panels.shape[:-2], lines, line_bytes)}
  arrays["scales"] = _in_panels(quantized.scales.mT)
  if quantized.zero_points is not None:
    arrays["zero_points"] = _in_panels(quantized.zero_points.mT)
  return arrays


def check_fits(name: str, fits: jax.Array, storage: np.dtype) -> None:
  if isinstance(fits, jax.core.Tracer) or checks.on_host(fits):
    return
  if jnp.issubdtype(storage, jnp.integer):
    raise ValueError(f"{name}: expected finite float32 values for {storage}, got NaN or infinity")
  largest = float(jnp.finfo(storage).max)
  raise ValueError(f"{name}: expected values up to {largest:g} for {storage}, got larger ones")


# Unpacking.


class Matrix(NamedTuple):
  """One prepared matrix. Its arrays may have leading axes."""

  arrays: Mapping[str, jax.Array]
  quantization: Quantization | None
  inputs: int
  outputs: int

  def _by_column(self) -> Arrays:
    """Each array as `(..., panels, rows, 16, elements of a column in a row)`."""
    arrays = {name: self.arrays[name] for name in NAMES if name in self.arrays}
    if self.quantization is None and "scales" in arrays:
      arrays["scales"] = arrays["scales"][..., None, :]
    return {
      name: array.reshape(*array.shape[:-1], WIDTH, array.shape[-1] // WIDTH)
      for name, array in arrays.items()
    }

  def _values(self, columns: Arrays, dtype: DTypeLike) -> jax.Array:
    """From each array's `(..., rows, elements)` of some columns, to their `(..., inputs)`."""
    words, others = columns["panels"], {name: x[..., 0] for name, x in columns.items()}
    if self.quantization is None:
      values = others["panels"]
      if "scales" in others:
        values = values.astype(np.float32) * others["scales"]
    else:
      if self.quantization.bits == 4:
        words = jnp.concatenate([words & 15, words >> 4], -1)
      integers = jax.lax.collapse(words, words.ndim - 2)[..., : self.inputs]
      quantized = Quantized(integers, others["scales"], others.get("zero_points"))
      values = quantizing.dequantize(quantized, self.quantization)
    return values.astype(compute_type(dtype) if "scales" in columns else dtype)

  def unpack(self, dtype: DTypeLike) -> jax.Array:
    """The rounded matrix, in `dtype` or, from integers, in at least float32."""
    columns = {name: array.swapaxes(-2, -3) for name, array in self._by_column().items()}
    values = self._values(columns, dtype)  # (..., panels, 16, inputs)
    matrix = jax.lax.collapse(jnp.moveaxis(values, -1, -3), values.ndim - 2)
    return matrix[..., : self.outputs] if self.outputs % WIDTH else matrix

  def columns(self, indices: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`(*indices.shape, inputs)` of the rounded matrix. The indices must be in range."""

    def take(array: jax.Array) -> jax.Array:
      # To gather 16-bit floats on a CPU, XLA would widen the whole array first.
      bits = jax.lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")
      taken = sharding.gathered(bits)[indices // WIDTH, :, indices % WIDTH]
      return jax.lax.bitcast_convert_type(taken, array.dtype)

    return self._values({name: take(array) for name, array in self._by_column().items()}, dtype)


# Checks of stored weights.


def operands(prepared: Prepared, panels: tuple[int, ...], scales: tuple[int, ...]) -> Arrays:
  """The arrays by their `NAMES`, checked against the shapes that they should have."""
  arrays = {name: checks.as_array("weights", x) for name, x in prepared._matrices().items()}
  meaning = "one set of prepared weights; stacked ones need vmap or scan"
  checks.has_shape("weights", arrays["panels"], panels, meaning)
  stored = arrays["panels"].dtype
  scale_type = arrays["scales"].dtype.name if "scales" in arrays else "no"
  if prepared._quantization():
    expected = "uint8 panels and zero points, with floating scales"
    zero_type = arrays["zero_points"].dtype if "zero_points" in arrays else np.uint8
    is_valid = stored == zero_type == np.uint8 and scale_type in SCALE_TYPES
  else:
    expected = "floating panels, or int8 ones with float32 scales"
    is_floating = jnp.issubdtype(stored, jnp.floating) and scale_type == "no"
    is_valid = is_floating or (stored == np.int8 and scale_type == "float32")
  if not is_valid:
    raise ValueError(f"weights: expected {expected}, got {stored} with {scale_type} scales")
  for name in arrays.keys() - {"panels"}:
    checks.has_shape("weights", arrays[name], scales, f"the {name.replace('_', ' ')}")
  return arrays


def check_version(prepared: Prepared) -> None:
  if prepared.version != (expected := type(prepared).version):
    raise ValueError(
      f"weights: expected version {expected} of the prepared format, got {prepared.version}. "
      "Install a newer jax_ext, or prepare them again."
    )


def attributes(quantization: Quantization | None, rounds: bool) -> dict[str, object]:
  """How the CPU kernels hear of version 2."""
  if quantization is None:
    return {}
  group_size = np.int64(quantization.group_size or 0)
  return {"bits": np.int64(quantization.bits), "group_size": group_size, "rounds": rounds}


@jax.custom_jvp
def frozen(array: jax.Array) -> jax.Array:
  """A gradient of zeros would let a model train without learning, so asking for one raises."""
  return array


@frozen.defjvp
def _refuse_derivative(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> NoReturn:
  raise TypeError(
    "weights: prepared weights have no derivative. Train the ordinary weights and prepare them "
    "afterwards, or keep these out of the arguments that are differentiated."
  )
