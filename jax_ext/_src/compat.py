"""Everything that differs between JAX versions, or that JAX's public interface does not offer."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jax._src import config, dispatch, lib
from jax._src.nn import initializers
from jax.extend import core
from jax.interpreters import mlir, partial_eval

# Newer versions fold a normal initializer's scale into the draw, which changes its last bit.
FOLDS_SCALE_INTO_NORMAL = hasattr(initializers, "_scaled_normal")


def x64_enabled() -> bool:
  return jax.dtypes.canonicalize_dtype(float).itemsize == 8


def needs_devices_when_lowered(primitive: core.Primitive) -> None:
  """`custom_partitioning` needs them, and JAX cannot see one that a lowering rule will emit."""
  dispatch.prim_requires_devices_during_lowering.add(primitive)


def register_pruning(primitive: core.Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
  """Sets `rule(used results, equation)`. Newer versions pass another argument between those."""
  partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def is_export(context: mlir.LoweringRuleContext) -> bool:
  return context.module_context.lowering_parameters.for_export


def compiler_will_partition(context: mlir.LoweringRuleContext) -> bool:
  """Whether XLA will split this program over several devices, in this process."""
  devices = getattr(context.module_context.axis_context, "device_assignment", None)
  return devices is not None and len(devices) > 1 and not is_export(context)


def cudnn_version() -> int | None:
  """Of the library that XLA uses, as 91900 for 9.19.0, or None without JAX's CUDA plugin."""
  return lib.cuda_versions.cudnn_get_version() if lib.cuda_versions else None


def pallas_is_interpreted() -> bool:
  return config.pallas_tpu_interpret_mode_context_manager.value is not None


def pallas_inside_a_lowering_rule() -> contextlib.AbstractContextManager[Any]:
  """The TPU interpreter has effects, which our primitives do not. The plain one takes its place."""
  if not pallas_is_interpreted():
    return contextlib.nullcontext()
  from jax.experimental.pallas import tpu

  return tpu.force_tpu_interpret_mode(True)  # type: ignore[arg-type]


def frames(equation: core.JaxprEqn) -> list[tuple[str, int]]:
  """The files and lines that made an equation, innermost first."""
  traceback: Any = equation.source_info.traceback
  return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []
