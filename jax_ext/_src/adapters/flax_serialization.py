"""Lets `flax.serialization` store prepared weights, without importing Flax before the user does."""

import dataclasses
import sys
from typing import Any

import jax

from jax_ext._src.dense import pytrees
from jax_ext._src.imports import ImportWatcher

_MODULE = "flax.serialization"


def _to_state(prepared: pytrees.Prepared) -> dict[str, jax.Array | str | None]:
  return {**pytrees.arrays(prepared), "label": prepared.label.text}


def _from_state(template: Any, state: dict[str, Any]) -> Any:
  if (stored := state.get("label")) != (own := template.label.text):
    raise ValueError(f"target: expected prepared weights like the stored ones, {stored}, got {own}")
  return dataclasses.replace(template, **{name: state[name] for name in pytrees.arrays(template)})


def _register(name: str) -> None:
  for cls in pytrees.CLASSES:
    sys.modules[name].register_serialization_state(cls, _to_state, _from_state, override=True)


def register_once_imported() -> None:
  if _MODULE in sys.modules:
    _register(_MODULE)
  else:
    ImportWatcher([_MODULE], _register).install()
