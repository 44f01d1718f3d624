"""Turns a lookup in a table of weights into `columns`: each entry is a column of the matrix."""

import jax
import jax.numpy as jnp

from jax_ext._src import jaxprs
from jax_ext._src.fused import sharding
from jax_ext._src.jaxprs import FlatEquation
from jax_ext._src.rewrite import axes, views
from jax_ext._src.rewrite.findings import NearMiss, Replacement
from jax_ext._src.rewrite.views import Use, Value, View

PRIMITIVES = "gather", "dynamic_slice", "slice"


def _entries(view: View, axis: int, indices: jax.Array, *operands: Value) -> jax.Array:
  """`(*indices.shape, features)`, for indices that are clipped to the table."""
  entries = view.axes[axis]
  features = axes.finest(*view.axes[:axis], *view.axes[axis + 1 :])
  count, stored = axes.size_of(entries), view.weight.in_order(entries)
  highest = min(count - 1, jnp.iinfo(indices.dtype).max)
  indices = indices.clip(0, highest).astype(jnp.int32)
  if stored != axes.finest(entries):  # The entries' axis was made by a transpose and a reshape.
    indices = axes.arranged(jnp.arange(count), (stored,), (entries,))[indices]
  found = view.matrix((), *operands).columns(indices)
  rows = tuple(map(axes.new_axis, indices.shape))
  return axes.arranged(found, (*rows, view.weight.in_order(features)), (*rows, features))


def _gathered(
  gather: FlatEquation, view: View, axis: int, starts: jax.Array, *operands: Value
) -> jax.Array:
  numbers, sizes = gather.params["dimension_numbers"], gather.params["slice_sizes"]
  indices = starts[..., numbers.start_index_map.index(axis)]
  found = _entries(view, axis, indices, *operands).astype(gather.results[0].type.dtype)
  if gather.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP:
    fits = jnp.ones(indices.shape, bool)
    for place, each in enumerate(numbers.start_index_map):
      highest = min(gather.operands[0].shape[each] - sizes[each], jnp.iinfo(starts.dtype).max)
      fits &= (starts[..., place] >= 0) & (starts[..., place] <= highest)
    found = jnp.where(fits[..., None], found, jnp.asarray(gather.params["fill_value"], found.dtype))
  kept = [size for each, size in enumerate(sizes) if each not in numbers.collapsed_slice_dims]
  found = found.reshape(*indices.shape, *kept)
  return jnp.moveaxis(found, range(indices.ndim, found.ndim), numbers.offset_dims)


def replacement(lookup: FlatEquation, view: View) -> tuple[Use, Replacement]:
  """For one of `PRIMITIVES`, whose first operand is the view."""
  is_gather, wanted = lookup.primitive == "gather", lookup.results[0].type
  sizes = lookup.params["slice_sizes"] if is_gather else wanted.shape
  axis = views.sliced_axis(lookup.operands[0].shape, sizes)
  if axis is None or sum(map(bool, view.axes)) != 2:
    raise NearMiss(f"`{lookup.primitive}` takes other parts of it than a table's rows")
  if is_gather:
    numbers, index = lookup.params["dimension_numbers"], lookup.operands[1]
    if numbers.operand_batching_dims or axis not in numbers.start_index_map:
      raise NearMiss("`gather` takes other parts of it than a table's rows")
  else:
    places = views.places_taken(lookup)
    assert places
    (index,) = places[1]

  def run(indices: jax.Array, *operands: Value) -> list[jax.Array]:
    if is_gather:
      found = _gathered(lookup, view, axis, jnp.asarray(indices), *operands)
    else:
      found = _entries(view, axis, jnp.asarray(indices), *operands).reshape(wanted.shape)
    return [jaxprs.typed_like(sharding.sharded_like(found, wanted), wanted)]

  features = axes.finest(*view.axes[:axis], *view.axes[axis + 1 :])
  return Use("lookup", lookup, features, view.axes[axis]), Replacement([index, *view.operands], run)
