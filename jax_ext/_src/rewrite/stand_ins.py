"""Traces a function with ordinary arrays standing in for weights, and runs it on prepared ones."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax

from jax_ext._src import origins
from jax_ext._src.jaxprs import FlatEquation, Variable
from jax_ext._src.rewrite import axes
from jax_ext._src.rewrite.findings import Rewrite
from jax_ext._src.rewrite.prepared_array import is_prepared
from jax_ext._src.rewrite.views import View, Weight
from jax_ext._src.rewrite.weight_walk import Walk

Result = TypeVar("Result")


class Traced(NamedTuple):
  walk: Walk  # It takes the leaves that were stood in for, and gives the traced results.
  structure: jax.tree_util.PyTreeDef  # Of the result.
  untraced: list[object]  # The result's leaves, with None for those that were traced.


def name_of(path: Sequence[object]) -> str:
  return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def source_of(equation: FlatEquation | None) -> str:
  return origins.source_of(equation) if equation else origins.UNKNOWN.source


def trace(
  function: Callable[..., object],
  arguments: tuple[object, ...],
  stood_in: Mapping[int, Weight | None],
) -> Traced:
  """`stood_in` has the leaves to trace, by their places. It records the uses of each `Weight`."""
  leaves, structure = jax.tree.flatten(arguments, is_prepared)
  types = [jax.ShapeDtypeStruct(leaves[i].shape, leaves[i].dtype) for i in stood_in]
  returned = []

  def on_stand_ins(*arrays: jax.Array) -> list[jax.Array]:
    changes = dict(zip(stood_in, arrays, strict=True))
    own = jax.tree.unflatten(structure, [changes.get(i, leaf) for i, leaf in enumerate(leaves)])
    results, layout = jax.tree.flatten(function(*own))
    returned.append((layout, [None if isinstance(x, jax.core.Tracer) else x for x in results]))
    return [result for result in results if isinstance(result, jax.core.Tracer)]

  closed = jax.make_jaxpr(on_stand_ins)(*types)
  given = [
    View(weight, Variable(aval), axes.finest(*weight.axes), weight.axes) if weight else None
    for weight, aval in zip(stood_in.values(), closed.in_avals, strict=True)
  ]
  return Traced(Walk(closed, given), *returned[0])


def _check_is_served(weight: Weight) -> None:
  assert weight.roles
  if obstacle := weight.obstacle(weight.roles.inputs, weight.roles.outputs):
    raise ValueError(
      f"{weight.name}: expected only the products and lookups that it was prepared for, but "
      f"{obstacle.reason} at {source_of(obstacle.equation)}. Prepare the weights for this "
      "function, or name this one in `skip`."
    )


def call(
  function: Callable[..., Result], arguments: tuple[object, ...], report: Callable[[Rewrite], None]
) -> Result:
  """`function(*arguments)`, where some of the arguments' leaves are prepared arrays."""
  weights, prepared = {}, []
  for place, (path, leaf) in enumerate(jax.tree.leaves_with_path(arguments, is_prepared)):
    if is_prepared(leaf):
      roles = leaf.roles()
      rounds = getattr(leaf.matrix_v1, "activations", None) is not None
      # The first keys only say which argument it is in.
      name = name_of(path[1:]).lstrip("0123456789/")
      weights[place] = Weight(f"weights {name}".strip(), roles.array, roles, rounds)
      prepared.append(leaf)
  walk, structure, untraced = trace(function, arguments, weights)
  for weight in weights.values():
    _check_is_served(weight)
    for use in weight.uses:
      report(Rewrite(use.kind, source_of(use.equation), None))
  results = walk(*(each.matrix_v1 for each in prepared))
  for result, origin in walk.passed_on.items():
    results[result] = prepared[origin]
  waiting = iter(results)
  return jax.tree.unflatten(structure, [next(waiting) if x is None else x for x in untraced])
