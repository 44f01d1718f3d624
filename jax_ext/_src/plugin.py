"""Loads the native CPU plugin, registers its targets with XLA, and calls them."""

import importlib
import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax

INSTRUCTION_SET_VARIABLE = "JAX_EXT_CPU_ISA"
_HOW_TO_BUILD = (
  "In a checkout, build it with `python build/build.py setup`; elsewhere, reinstall jax_ext."
)


def _load() -> tuple[ModuleType | None, str]:
  try:
    module = importlib.import_module("jaxlib_ext._cpu")
  except ImportError as error:
    return None, str(error)
  if forced := os.environ.get(INSTRUCTION_SET_VARIABLE):
    try:
      module.select_instruction_set(forced)
    except ValueError as error:
      raise ValueError(f"{INSTRUCTION_SET_VARIABLE}: {error}") from None
  for name, handler in module.targets().items():
    jax.ffi.register_ffi_target(name, handler, platform="cpu")
  return module, ""


# Loaded on import, so that an exported program finds its targets without tracing anything.
cpu, _load_error = _load()


def why_missing(target: str) -> str | None:
  """Why the plugin cannot run `target` and what to do about it, or None if it can."""
  if cpu is None:
    return f"the jaxlib_ext plugin did not load ({_load_error}). {_HOW_TO_BUILD}"
  if target not in cpu.targets():
    return f"the plugin at {cpu.__file__} is too old to have {target}. {_HOW_TO_BUILD}"
  return None


def call(
  target: str,
  operands: Mapping[str, jax.Array],
  results: Mapping[str, jax.ShapeDtypeStruct],
  attributes: Mapping[str, Any],
) -> dict[str, jax.Array]:
  """Runs a target. The kernels find their buffers by name, not by position."""
  outputs = jax.ffi.ffi_call(target, list(results.values()))(
    *operands.values(), operands=",".join(operands), results=",".join(results), **attributes
  )
  return dict(zip(results, outputs, strict=True))
