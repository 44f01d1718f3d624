"""Opens Orbax checkpoints from before prepared weights had a label, as dense/pytrees.py has it."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jax_ext._src import checks
from jax_ext._src.dense import pytrees

Tree = TypeVar("Tree")


def restore_unlabelled(restore: Callable[[Any], object], template: Tree) -> Tree:
  """Opens a checkpoint whose prepared weights do not record what they were prepared for.

  Orbax refuses to restore such a file into today's prepared weights. Nothing in it can show that
  the template is for the right layers, so make sure of that, and save the result again.

  Args:
    restore: takes a template and gives its values from the file, as
      ``functools.partial(checkpointer.restore, path)`` does.
    template: any pytree with prepared weights in it.

  Returns:
    The template's structure, with the file's values.

  Examples:
    >>> template = {"head": nn.prepare_weights(jnp.zeros((1, 2)))}
    >>> stored = {"head": {"panels_v1": jnp.full((1, 1, 16), 0.5), "scales": None}}
    >>> jax_ext.restore_unlabelled(lambda _: stored, template)["head"].unpack().tolist()
    [[0.5, 0.5]]
  """

  restored = restore(jax.tree.map(_without_label, template, is_leaf=_is_prepared))
  return jax.tree.map(_with_label, template, restored, is_leaf=_is_prepared)


def _is_prepared(node: object) -> bool:
  return isinstance(node, pytrees.Version1)


def _without_label(node: object) -> object:
  return pytrees.arrays(node) if isinstance(node, pytrees.Version1) else node


def _with_label(node: object, found: Any) -> object:
  """Puts what the file has in the place of a node of the template."""
  if not isinstance(node, pytrees.Version1):
    return found
  file_is_int8, template_is_int8 = _holds_int8(found), node.scales is not None
  if file_is_int8 != template_is_int8:
    storage = "int8" if file_is_int8 else "floating"
    raise ValueError(f"template: expected {storage} storage, as in the file, got {node.label.text}")
  return dataclasses.replace(node, **found)  # type: ignore[type-var]


def _holds_int8(found: dict[str, jax.Array | None]) -> bool:
  """Orbax skips scales that the template lacks, and casts the integers to the template's type."""
  if found["scales"] is not None:
    return True
  panels = np.asarray(checks.on_host(found["panels_v1"]), np.float32)
  return bool(np.abs(panels).max(initial=0) == 127 and (panels == panels.round()).all())
