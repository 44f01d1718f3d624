"""Lets `flax.serialization` store prepared weights, without importing Flax before the user does."""

import dataclasses
import sys
from typing import Any

from jax_ext._src.dense import pytrees
from jax_ext._src.imports import ImportWatcher

_MODULE = "flax.serialization"


def _to_state(prepared: pytrees.Prepared) -> dict[str, object]:
  """A `PreparedArray` holds prepared weights in turn."""
  fields = sys.modules[_MODULE].to_state_dict(pytrees.arrays(prepared))
  return {**fields, "label": prepared.label.text}


def _from_state(template: Any, state: dict[str, Any]) -> Any:
  if (stored := state.get("label")) != (own := template.label.text):
    raise ValueError(f"target: expected prepared weights like the stored ones, {stored}, got {own}")
  fields = {
    name: _from_state(old, state[name]) if isinstance(old, pytrees.Prepared) else state[name]
    for name, old in pytrees.arrays(template).items()
  }
  return dataclasses.replace(template, **fields)


def _register(name: str) -> None:
  for cls in pytrees.CLASSES:
    sys.modules[name].register_serialization_state(cls, _to_state, _from_state, override=True)


def register_once_imported() -> None:
  if _MODULE in sys.modules:
    _register(_MODULE)
  else:
    ImportWatcher([_MODULE], _register).install()
