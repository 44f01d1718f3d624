"""Loads the native plugins, registers their targets with XLA, and calls them."""

import contextlib
import ctypes
import importlib
import importlib.util
import os
import pathlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax

INSTRUCTION_SET_VARIABLE = "JAX_EXT_CPU_ISA"
_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA", "rocm": "ROCM"}
_HOW_TO_BUILD = {
  "cpu": "Reinstall jax_ext or, in a checkout, run `python build/build.py setup`.",
  "cuda": "In a checkout, build it with `python build/build.py setup cuda`.",
  "rocm": "In a checkout, build it with `python build/build.py setup rocm`.",
}


def load_nvidia_libraries() -> None:
  """Loads those from NVIDIA's Python packages, where the system's loader would not look."""
  packages = importlib.util.find_spec("nvidia")
  for folder in (packages and packages.submodule_search_locations) or ():
    for library in ("cu13/lib/libcudart.so.13", "cudnn/lib/libcudnn.so.9"):
      with contextlib.suppress(OSError):
        ctypes.CDLL(str(pathlib.Path(folder, library)))


def _load(platform: str) -> ModuleType | str:
  """The platform's module, or why there is none."""
  name = f"jaxlib_ext._{platform}"
  try:
    if platform == "cuda" and importlib.util.find_spec(name):
      load_nvidia_libraries()
    module = importlib.import_module(name)
  except ImportError as error:
    return str(error)
  for target, handler in module.targets().items():
    jax.ffi.register_ffi_target(target, handler, platform=_XLA_PLATFORMS[platform])
  return module


# Loaded on import, so that an exported program finds its targets without tracing anything.
_loaded = {platform: _load(platform) for platform in _XLA_PLATFORMS}
modules = {platform: each for platform, each in _loaded.items() if not isinstance(each, str)}

if (_forced := os.environ.get(INSTRUCTION_SET_VARIABLE)) and "cpu" in modules:
  try:
    modules["cpu"].select_instruction_set(_forced)
  except ValueError as error:
    raise ValueError(f"{INSTRUCTION_SET_VARIABLE}: {error}") from None


def why_missing(platform: str, target: str | None = None) -> str | None:
  """Why a platform's plugin cannot run `target` and what to do about it, or None if it can."""
  advice = _HOW_TO_BUILD[platform]
  if (module := modules.get(platform)) is None:
    return f"the jaxlib_ext {platform} plugin did not load ({_loaded[platform]}). {advice}"
  if target is not None and target not in module.targets():
    return f"the plugin at {module.__file__} is too old to have {target}. {advice}"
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
