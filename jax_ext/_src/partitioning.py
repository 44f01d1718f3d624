"""Runs an operation on each shard, where the sharding allows, and gathers where it does not.

An operation names the axes along which it can be split; those with one name split together. An
axis of size 1 is shared by all shards, so a result that lacks a split axis is a sum over them.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax.experimental import custom_partitioning as custom
from jax.sharding import NamedSharding, PartitionSpec

Arrays = dict[str, jax.Array]
Shapes = Mapping[str, jax.ShapeDtypeStruct]
AxisNames = tuple[str | None, ...]
NameAxes = Callable[[str], AxisNames]  # From an array's name.
Split = dict[str, tuple[str, ...]]  # The mesh axes for each named axis.


def varying_axes(tree: Any) -> frozenset[str]:
  """Inside `shard_map`, the mesh axes along which any of the arrays differs."""
  arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
  return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def varying_like(tree: Any, others: Any) -> Any:
  """Marks arrays as differing between shards wherever they or the others do.

  Loops and kernels need that of their operands. Its transpose sums the gradients of shared ones.
  """
  if not (axes := varying_axes((tree, others))):
    return tree

  def cast(array: jax.Array) -> jax.Array:
    missing = tuple(sorted(axes - varying_axes(array), key=str))
    return jax.lax.pcast(array, missing, to="varying") if missing else array

  return jax.tree.map(cast, tree)


def whole_along_first_axis(array: jax.Array) -> jax.Array:
  """Gathers an axis that an explicit mesh shards, so that it can be sliced."""
  sharding = jax.typeof(array).sharding
  if sharding.spec[0] is None:
    return array
  return jax.sharding.reshard(array, sharding.update(spec=PartitionSpec(None, *sharding.spec[1:])))


def _named(arrays: Mapping[str, Any], name_axes: NameAxes) -> dict[str, AxisNames]:
  return {
    name: tuple(None if n == 1 else axis for axis, n in zip(name_axes(name), x.shape, strict=True))
    for name, x in arrays.items()
  }


def _sizes(axis: str, arrays: Mapping[str, Any], axes: Mapping[str, AxisNames]) -> list[Any]:
  return [x.shape[axes[name].index(axis)] for name, x in arrays.items() if axis in axes[name]]


def _choose(arrays: Mapping[str, Any], axes: Mapping[str, AxisNames], mesh: Any) -> Split:
  """Follows the first array that is sharded along each axis, as far as the sizes divide."""
  split: Split = {}
  for name, array in arrays.items():
    for axis, entry in zip(axes[name], getattr(array.sharding, "spec", ()), strict=False):
      if axis is None or entry is None or split.get(axis):
        continue
      taken = {each for chosen in split.values() for each in chosen}
      wanted = tuple(each for each in jax.tree.leaves(entry) if each not in taken)
      while any(size % _shards(wanted, mesh) != 0 for size in _sizes(axis, arrays, axes)):
        wanted = wanted[:-1]
      split[axis] = wanted
  return split


def _shards(mesh_axes: Iterable[str], mesh: Any) -> int:
  return math.prod(mesh.shape[axis] for axis in mesh_axes)


def _spec(axes: AxisNames, split: Split) -> PartitionSpec:
  return PartitionSpec(*(split.get(axis or "") or None for axis in axes))


def over_explicit_mesh(
  function: Callable[[Arrays], Arrays], operands: Arrays, outputs: Shapes, name_axes: NameAxes
) -> Arrays:
  """Calls `function`, through `shard_map` if the operands' types carry a sharding."""
  types = {name: jax.typeof(array) for name, array in operands.items()}
  mesh = jax.sharding.get_abstract_mesh()
  if mesh.empty:
    mesh = next((t.sharding.mesh for t in types.values() if not t.sharding.mesh.empty), mesh)
  if not mesh.explicit_axes:
    return function(varying_like(operands, ()))
  axes = _named(operands, name_axes)
  split = _choose(types, axes, mesh)
  specs = {name: _spec(axes[name], split) for name in operands}
  with jax.sharding.use_abstract_mesh(mesh):
    return jax.shard_map(
      lambda shards: function(varying_like(shards, ())),
      in_specs=(specs,),
      out_specs={name: _spec(own, split) for name, own in _named(outputs, name_axes).items()},
      # The default is all that are left: a `vmap` around this may have taken one.
      axis_names=frozenset(mesh.explicit_axes if mesh.auto_axes else ()),
    )(jax.sharding.reshard(operands, specs))


def _shardy_rule(arrays: Mapping[str, Any], results: Shapes, name_axes: NameAxes) -> Any:
  everything = {**arrays, **results}
  axes, multiples = _named(everything, name_axes), {}

  def factor(name: str, position: int) -> Any:
    if (axis := axes[name][position]) is None:
      return f"{name}_{position}"
    multiple = everything[name].shape[position] // min(_sizes(axis, everything, axes))
    if multiple == 1:
      return axis
    multiples[f"{axis}_group"] = multiple  # Such as the query heads of one key head.
    return custom.CompoundFactor(axis, f"{axis}_group")

  operands, outputs = (
    tuple(custom.ArrayMapping(*(factor(name, i) for i in range(len(axes[name])))) for name in names)
    for names in (arrays, results)
  )
  return custom.SdyShardingRule(operands, outputs, **multiples)


def over_automatic_mesh(
  kernel: Callable[[Arrays, Shapes], Arrays], arrays: Arrays, results: Shapes, name_axes: NameAxes
) -> Arrays:
  """Calls `kernel(arrays, results)`, which XLA cannot see into, in a way that it can split."""
  if any(0 in array.shape for array in (*arrays.values(), *results.values())):
    return kernel(arrays, results)
  axes = _named({**arrays, **results}, name_axes)

  def call(shapes: Shapes, shards: Iterable[jax.Array]) -> list[jax.Array]:
    computed = kernel(dict(zip(arrays, shards, strict=True)), shapes)
    return [computed[name] for name in results]

  def partition(mesh: Any, given: Any, wanted: Any) -> Any:
    split = _choose(dict(zip(axes, (*given, *wanted), strict=True)), axes, mesh)
    shardings = {name: NamedSharding(mesh, _spec(own, split)) for name, own in axes.items()}
    local = {
      name: jax.ShapeDtypeStruct(shardings[name].shard_shape(shape.shape), shape.dtype)
      for name, shape in results.items()
    }

    def on_shard(*shards: jax.Array) -> list[jax.Array]:
      return [
        jax.lax.psum(part, tuple(each for a in split if a not in axes[name] for each in split[a]))
        for name, part in zip(results, call(local, shards), strict=True)
      ]

    return mesh, on_shard, [shardings[n] for n in results], tuple(shardings[n] for n in arrays)

  whole = custom.custom_partitioning(lambda *operands: call(results, operands))
  whole.def_partition(partition, sharding_rule=_shardy_rule(arrays, results, name_axes))
  return dict(zip(results, whole(*arrays.values()), strict=True))
