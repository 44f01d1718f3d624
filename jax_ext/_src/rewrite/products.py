"""Turns a product with a weight into `nn.linear`, with the bias that follows it."""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_ext._src import jaxprs
from jax_ext._src.dense import api as dense
from jax_ext._src.fused import precision, sharding
from jax_ext._src.jaxprs import FlatEquation, Variable
from jax_ext._src.rewrite import axes, views
from jax_ext._src.rewrite.axes import Axes, Axis, Placed
from jax_ext._src.rewrite.findings import NearMiss, Replacement
from jax_ext._src.rewrite.replacing import Readers, Replacements
from jax_ext._src.rewrite.views import Use, Value, View

_SELECTING = "convert_element_type", "dynamic_slice", "reshape", "slice", "squeeze"


class _Product(NamedTuple):
  """The meaning of a `dot_general`'s axes."""

  x: Placed
  result: Axes
  stack: Axis  # Each layer along these has an `x` of its own.
  rows: Axes
  inputs: Axis
  outputs: Axis


def _read(dot: FlatEquation, side: int, view: View) -> _Product:
  x, (summed, paired) = dot.operands[1 - side], dot.params["dimension_numbers"]
  own, other = ((*summed[i], *paired[i]) for i in (side, 1 - side))
  shared = {theirs: view.axes[ours] for ours, theirs in zip(own, other, strict=True)}
  x_axes = tuple(shared.get(i, axes.new_axis(size)) for i, size in enumerate(x.shape))
  rows = tuple(axis for i, axis in enumerate(x_axes) if i not in shared)
  columns = tuple(axis for i, axis in enumerate(view.axes) if i not in own)
  stack = tuple(view.axes[i] for i in paired[side])
  return _Product(
    x=Placed(x, x_axes),
    result=(*stack, *rows, *columns) if side else (*stack, *columns, *rows),
    stack=axes.finest(*stack),
    rows=rows,
    inputs=axes.finest(*(view.axes[i] for i in summed[side])),
    outputs=axes.finest(*columns),
  )


class _Ending(NamedTuple):
  """An equation whose result is the product, in these axes and perhaps with a bias."""

  equation: FlatEquation
  axes: Axes
  bias: Placed | None


def _is_stored(variable: Variable) -> bool:
  producer = variable.producer
  return not producer or (producer.primitive in _SELECTING and _is_stored(producer.operands[0]))


def _bias_after(dot: FlatEquation, product: _Product, readers: Readers) -> _Ending | None:
  """Nothing else may read the product on the way there."""
  (variable,), layout = dot.results, product.result
  while len(readers[variable]) == 1 and (reader := readers[variable][0]):
    if reader.primitive == "add" and reader.results[0].shape == variable.shape:
      (other,) = (each for each in reader.operands if each is not variable)
      bias = Placed.beside(other, layout).source()
      if not axes.are_same(bias.atoms, (*product.stack, *product.outputs)):
        return None
      # Beside a single row, a residual has a bias's shape too. Under `vmap`, each example would
      # then need a product of its own.
      is_parameter = _is_stored(bias.variable) and len(readers[bias.variable]) == 1
      return _Ending(reader, layout, bias) if any(product.rows) or is_parameter else None
    if (moved := views.moved(reader, layout)) is None:
      return None
    variable, layout = reader.results[0], moved
  return None


def _linear(
  dot: FlatEquation, product: _Product, view: View, ending: _Ending, x: jax.Array, *rest: Value
) -> list[jax.Array]:
  """`rest` has the values of the view's operands, and then any bias."""
  stack, wanted = (product.stack,) if product.stack else (), ending.equation.results[0].type
  inputs, outputs = map(view.weight.in_order, (product.inputs, product.outputs))
  is_coarse = precision.is_coarse(dot.params["precision"])
  exactness = contextlib.nullcontext() if is_coarse else jax.default_matmul_precision("highest")
  with exactness, jax.numpy_dtype_promotion("standard"):
    # The sums must not be rounded to a narrower type than the product asked for.
    x = jnp.asarray(x, jnp.promote_types(product.x.variable.type.dtype, wanted.dtype))
    x = axes.arranged(x, product.x.axes, (*stack, *product.rows, inputs))
    matrix = view.matrix(stack, *rest[: len(view.operands)])
    bias = ending.bias and axes.arranged(jnp.asarray(rest[-1]), ending.bias.axes, (*stack, outputs))
    y = (jax.vmap(dense.linear) if stack else dense.linear)(x, matrix, bias)
  y = axes.arranged(y, (*stack, *product.rows, outputs), ending.axes)
  return [jaxprs.typed_like(sharding.sharded_like(y, wanted), wanted)]


def replacements(
  dot: FlatEquation, side: int, view: View, readers: Readers
) -> tuple[Use, Replacements]:
  """For the product, and for the addition of its bias. `side` is the view's place as an operand."""
  x = dot.operands[1 - side]
  is_real = views.is_float(x) or x.type.dtype.kind in "biu"
  if not is_real or not views.is_float(dot.results[0]):
    raise NearMiss("its product is not in floating point of 16 bits or more")
  product = _read(dot, side, view)
  endings = _Ending(dot, product.result, None), _bias_after(dot, product, readers)
  return Use("product", dot, product.inputs, product.outputs), {
    ending.equation: Replacement(
      [product.x.variable, *view.operands, *([ending.bias.variable] if ending.bias else [])],
      functools.partial(_linear, dot, product, view, ending),
    )
    for ending in filter(None, endings)
  }
