"""`prepare`: prepared weights for a model that was not written for them."""

import functools
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ext._src.dense.weights import prepare_weights
from jax_ext._src.nn import calculus
from jax_ext._src.rewrite import api, axes, prepared_array, stand_ins
from jax_ext._src.rewrite.findings import Rewrite
from jax_ext._src.rewrite.prepared_array import PreparedArray, is_prepared
from jax_ext._src.rewrite.views import Obstacle, Weight

Weights = TypeVar("Weights")
# Smaller or narrower matrices save little, and are often those that rounding hurts most, such as a
# classifier or a router.
_FEWEST_ELEMENTS, _SHORTEST_SIDE = 2**14, 32


class Storage(TypedDict, total=False):
  """The options of `nn.prepare_weights`."""

  dtype: DTypeLike | None
  activations: DTypeLike | None
  group_size: int | None


def _is_candidate(leaf: object) -> bool:
  if not isinstance(leaf, jax.Array | np.ndarray) or not jnp.issubdtype(leaf.dtype, jnp.floating):
    return False
  return leaf.ndim >= 2 and leaf.size >= _FEWEST_ELEMENTS


def _matching(argument: str, pattern: object, names: Sequence[str]) -> set[str]:
  try:
    expression = re.compile(pattern)  # type: ignore[call-overload]
  except (TypeError, re.error):
    raise ValueError(f"{argument}: expected a regular expression, got {pattern!r}") from None
  if not (found := set(filter(expression.search, names))):
    raise ValueError(
      f"{argument}: expected a pattern that matches a path such as {max(names, default='')!r}, "
      f"got {pattern!r}"
    )
  return found


def _storages(
  names: Sequence[str], default: Storage, skip: Iterable[str], overrides: Mapping[str, Storage]
) -> dict[str, Storage]:
  """For each leaf that is not skipped."""
  if not isinstance(overrides, Mapping):
    raise TypeError(f"overrides: expected a dict of patterns, got {type(overrides).__name__}")
  if not isinstance(skip, Iterable):
    raise TypeError(f"skip: expected a pattern or a list of them, got {type(skip).__name__}")
  storages = dict.fromkeys(names, default)
  for pattern, storage in reversed(list(overrides.items())):
    if not isinstance(storage, Mapping) or not storage.keys() <= default.keys():
      raise ValueError(
        f"overrides: expected a dict with some of {', '.join(default)} for each pattern, "
        f"got {storage!r}"
      )
    storages |= dict.fromkeys(_matching("overrides", pattern, names), storage)
  patterns = [skip] if isinstance(skip, str) else skip
  skipped = {name for pattern in patterns for name in _matching("skip", pattern, names)}
  return {name: storage for name, storage in storages.items() if name not in skipped}


def _obstacle(weight: Weight) -> Obstacle | None:
  """Why it should stay as it is."""
  if not weight.uses:
    return next(iter(weight.obstacles), Obstacle(None, "it is not used"))
  first = weight.uses[0]
  if obstacle := weight.obstacle(first.inputs, first.outputs):
    return obstacle
  sides = axes.size_of(first.inputs), axes.size_of(first.outputs)
  if min(sides) < _SHORTEST_SIDE or math.prod(sides) < _FEWEST_ELEMENTS:
    return Obstacle(first.equation, f"a matrix of {sides[0]} by {sides[1]} is too small to gain")
  if all(use.equation.primitive.endswith("slice") for use in weight.uses):
    return Obstacle(first.equation, "only single rows are taken from it, as from stacked biases")
  return None


def _prepared(array: jax.Array, leading: int, layout: str, storage: Storage) -> PreparedArray:
  roles = prepared_array.roles_in(array.shape[:leading], layout)
  matrix = prepare_weights(axes.arranged(array, roles.array, roles.matrix), **storage)
  return PreparedArray(matrix, layout, array.dtype.name)


def _prepare_tree(
  f: Callable[..., object],
  weights: Weights,
  args: tuple[object, ...],
  storages_for: Callable[[Sequence[str]], dict[str, Storage]],
) -> tuple[Weights, list[Rewrite]]:
  with_paths, structure = jax.tree.flatten_with_path(weights, is_prepared)
  names, leaves = [stand_ins.name_of(path) for path, _ in with_paths], [x for _, x in with_paths]
  storages = storages_for(names)
  candidates = {
    place: Weight(name, tuple(map(axes.new_axis, leaf.shape)))
    for place, (name, leaf) in enumerate(zip(names, leaves, strict=True))
    if name in storages and _is_candidate(leaf)
  }
  abstract = {
    place: None
    for place, leaf in enumerate(jax.tree.leaves((weights, args), is_prepared))
    if isinstance(leaf, jax.ShapeDtypeStruct | PreparedArray)
  }
  with calculus.with_plain_formulas(True):  # As `fuse` will trace it.
    stand_ins.trace(f, (weights, *args), {**abstract, **candidates})

  findings, made = [], {}
  for place, weight in candidates.items():
    if obstacle := _obstacle(weight):
      source = stand_ins.source_of(obstacle.equation)
      findings.append(Rewrite("matrix", source, f"{obstacle.reason} ({weight.name or 'weights'})"))
      continue
    _, equation, inputs, outputs = weight.uses[0]
    findings.append(Rewrite("matrix", stand_ins.source_of(equation), None))
    leading, layout = prepared_array.layout_of(weight.axes, *map(axes.finest, (inputs, outputs)))
    array, storage = leaves[place], storages[weight.name]
    # An array that the tree holds twice, as some tied embeddings are, is prepared once.
    if (key := (id(array), layout, id(storage))) not in made:
      try:
        made[key] = _prepared(jnp.asarray(array), leading, layout, storage)
      except ValueError as error:
        raise ValueError(f"{error} (while preparing {weight.name or 'weights'})") from None
    leaves[place] = made[key]
  return jax.tree.unflatten(structure, leaves), findings


def prepare(
  f: Callable[..., object],
  weights: Weights,
  *args: object,
  dtype: DTypeLike | None = None,
  activations: DTypeLike | None = None,
  group_size: int | None = None,
  skip: str | Iterable[str] = (),
  overrides: Mapping[str, Storage] | None = None,
) -> Weights:
  """Prepares the large matrices that ``f`` only multiplies by or looks up in, for :func:`fuse`.

  It traces ``f(weights, *args)`` to learn how each one is used, and runs none of it.

  Args:
    f: a function that :func:`jax.jit` could trace.
    weights: a pytree, or a module of Equinox or NNX. It is not changed.
    *args: examples of the other arguments. Arrays may be :class:`jax.ShapeDtypeStruct`, and may
      have other sizes later.
    dtype: the storage, as for :func:`jax_ext.nn.prepare_weights`.
    activations: None, or ``jnp.int8`` to round each product's other operand too.
    group_size: how many inputs share a scale.
    skip: regular expressions. A leaf stays as it is if one occurs in its path, which is written
      like ``"params/Dense_0/kernel"``.
    overrides: from such expressions to dicts of ``dtype``, ``activations`` and ``group_size``. The
      first that occurs in a leaf's path takes the place of all three arguments.

  Returns:
    ``weights``, with a :class:`PreparedArray` in the place of each such matrix. It warns if there
    is none.

  Examples:
    >>> def model(weights, tokens):
    ...   return jnp.tanh(weights["table"][tokens] @ weights["mix"]) @ weights["table"].T
    >>> weights = {"table": jnp.ones((1000, 128)), "mix": jnp.eye(128)}
    >>> tokens = jnp.array([3, 14])
    >>> prepared = jax_ext.prepare(model, weights, tokens, dtype=jnp.int8)
    >>> prepared["table"]
    PreparedArray('o1000 i128', PreparedWeights(float32[128, 1000] in int8))
    >>> jax.jit(jax_ext.fuse(model))(prepared, tokens).shape
    (2, 1000)
  """
  if not callable(f):
    raise TypeError(f"f: expected a function, got {type(f).__name__}")
  storages_for = functools.partial(
    _storages,
    default=Storage(dtype=dtype, activations=activations, group_size=group_size),
    skip=skip,
    overrides={} if overrides is None else overrides,
  )
  nnx: Any = sys.modules.get("flax.nnx")
  if nnx and isinstance(weights, nnx.Module):  # As a pytree, it would lose what its parts share.
    graph, state = nnx.split(weights)

    def on_state(state: object, *args: object) -> object:
      return f(nnx.merge(graph, state, copy=True), *args)

    state, findings = _prepare_tree(on_state, state, args, storages_for)
    prepared = nnx.merge(graph, state, copy=True)
  else:
    prepared, findings = _prepare_tree(f, weights, args, storages_for)

  if api.log.value:
    api.log.value.findings += findings
  elif all(finding.reason for finding in findings):
    none = f"no floating-point leaf that could be has {_FEWEST_ELEMENTS} elements or more"
    reasons = list(map(str, findings)) or [none]
    warnings.warn("\n  ".join(["jax_ext.prepare prepared nothing:", *reasons]), stacklevel=2)
  return prepared
