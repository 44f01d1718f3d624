"""Computes a GELU with `erf` where its result is about to be rounded to 8 bits.

JAX's exact GELU is `x / 2 * erfc(-x / sqrt(2))`. On a CPU `1 - erf` takes a third of the time of
`erfc`. It differs by about a millionth at most, which matters only for the tiny values of the
negative tail, and rounding removes those.
"""

import math

import jax
import jax.numpy as jnp

from jax_ext._src import jaxprs
from jax_ext._src.jaxprs import FlatEquation, Variable
from jax_ext._src.rewrite.findings import Replacement
from jax_ext._src.rewrite.replacing import Readers, Replacements

_PASSING_ON = {*jaxprs.IDENTITIES, "convert_element_type", "reshape", "transpose"}
_SATURATED = 4  # From here on `erfc` is below float32's spacing at 1.


def _as_multiple(variable: Variable) -> tuple[Variable, float]:
  """The variable that it is a known multiple of, and the factor."""
  producer = variable.producer
  if producer and producer.primitive == "neg":
    base, factor = _as_multiple(producer.operands[0])
    return base, -factor
  if producer and producer.primitive == "mul":
    for known, other in (producer.operands, producer.operands[::-1]):
      if known.shape == () and known.value is not None and not isinstance(known.value, jax.Array):
        base, factor = _as_multiple(other)
        return base, factor * float(known.value)  # type: ignore[arg-type]
  return variable, 1


def _erfc_of_gelu(x: Variable, readers: Readers) -> FlatEquation | None:
  """If `x` is a GELU's result, and nothing else reads that."""
  while len(readers[x]) == 1 and x.producer and x.producer.primitive in _PASSING_ON:
    x = x.producer.operands[0]
  if len(readers[x]) != 1 or not x.producer or x.producer.primitive != "mul":
    return None
  for half, tail in (x.producer.operands, x.producer.operands[::-1]):
    if tail.producer and tail.producer.primitive == "erfc" and len(readers[tail]) == 1:
      (base, outer), (other, inner) = map(_as_multiple, (half, tail.producer.operands[0]))
      if base is other and outer == 0.5 and math.isclose(inner, -(0.5**0.5), rel_tol=1e-2):
        return tail.producer
  return None


def _one_minus_erf(z: jax.Array) -> list[jax.Array]:
  wide = z.astype(jnp.promote_types(z.dtype, jnp.float32))
  # A huge input must not magnify what rounding leaves of the difference.
  return [jnp.where(wide > _SATURATED, 0, 1 - jax.lax.erf(wide)).astype(z.dtype)]


def replacements(rounded: Variable, readers: Readers) -> Replacements:
  """For the operand of a product that rounds its activations."""
  erfc = _erfc_of_gelu(rounded, readers)
  return {erfc: Replacement(erfc.operands, _one_minus_erf)} if erfc else {}
