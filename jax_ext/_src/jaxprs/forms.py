"""What the parameters of particular primitives mean."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jax_ext._src.jaxprs.equations import (
  JAX_FOLDER,
  PLAIN_CALLS,
  ClosedJaxpr,
  Equation,
  Value,
  bodies,
  closed_body,
  output_types,
  scanned_inputs,
)
from jax_ext._src.jaxprs.flat import (
  FlatEquation,
  Variable,
)


def shard_map_like(equation: Equation, function: Callable[..., Value]) -> Callable[..., Value]:
  params = equation.params
  return jax.shard_map(
    function,
    mesh=params["mesh"],
    in_specs=tuple(params["in_specs"]),
    out_specs=tuple(params["out_specs"]),
    axis_names=params["newly_manual_axes"],
    check_vma=params["check_vma"],
  )


def can_inline(call: Equation) -> bool:
  """Whether a call means no more than its body, as one that sets shardings or `remat` does."""
  if call.primitive.name == "custom_jvp_call":  # These rules give the body's own derivative.
    (body,) = bodies(call)
    return body.function in ("_softmax", "_logsumexp_impl") and body.location.startswith(JAX_FOLDER)
  if call.primitive.name != "jit":
    return call.primitive.name in PLAIN_CALLS - {"remat2"}
  shardings = (*call.params["in_shardings"], *call.params["out_shardings"])
  return not any(isinstance(each, jax.sharding.Sharding) for each in shardings)


def reducer(reduce: FlatEquation) -> str | None:
  """The one primitive that a `reduce` combines its elements with, if it is that simple."""
  body = closed_body(reduce.equation).jaxpr
  if len(body.eqns) != 1 or len(body.invars) != 2:
    return None
  (only,) = body.eqns
  is_plain = list(only.invars) == list(body.invars) and list(only.outvars) == list(body.outvars)
  return only.primitive.name if is_plain else None


class ScanLayout(NamedTuple):
  """The places of a scan's arrays, which are the same in its body."""

  body: ClosedJaxpr
  steps: int
  reverse: bool
  remat: bool  # Whether the body asks to be recomputed in the backward pass.
  states: list[int]  # Among the operands, as the inputs are.
  inputs: list[int]
  finals: list[int]  # Among the results, as the outputs are.
  outputs: list[int]
  unchanged: dict[int, int]  # For a carry that the body only passes on, its result and operand.


def scan_layout(scan: Equation) -> ScanLayout:
  body = closed_body(scan)
  inputs = [i for i, is_scanned in enumerate(scanned_inputs(scan)) if is_scanned]
  pairs = zip(output_types(scan), body.out_avals, strict=True)
  carries = sum(outer.ndim == inner.ndim for outer, inner in pairs)
  first = len(scan.invars) - len(inputs) - carries
  variables, results = body.jaxpr.invars, body.jaxpr.outvars
  unchanged = {i: first + i for i in range(carries) if results[i] is variables[first + i]}
  finals = [i for i in range(carries) if i not in unchanged]
  return ScanLayout(
    body=body,
    steps=scan.params["length"],
    reverse=scan.params["reverse"],
    remat=any(each.primitive.name == "remat2" for each in body.jaxpr.eqns),
    states=[first + i for i in finals],
    inputs=inputs,
    finals=finals,
    outputs=list(range(carries, len(results))),
    unchanged=unchanged,
  )


class WhileLayout(NamedTuple):
  """A `while_loop`'s two bodies, and the operands that each takes."""

  test: ClosedJaxpr
  step: ClosedJaxpr
  test_operands: list[int]
  step_operands: list[int]
  states: list[int]  # Both take these last.


def while_layout(loop: Equation) -> WhileLayout:
  for_test, for_step = loop.params["cond_nconsts"], loop.params["body_nconsts"]
  states = list(range(for_test + for_step, len(loop.invars)))
  return WhileLayout(
    test=loop.params["cond_jaxpr"],
    step=loop.params["body_jaxpr"],
    test_operands=[*range(for_test), *states],
    step_operands=list(range(for_test, len(loop.invars))),
    states=states,
  )


def checkpoint_like(remat: Equation, function: Callable[..., Value]) -> Callable[..., Value]:
  """The function may have other arguments, so a choice for each argument holds for all."""
  prevents = remat.params["prevent_cse"]
  prevents = any(prevents) if isinstance(prevents, tuple) else prevents
  return jax.checkpoint(function, prevent_cse=prevents, policy=remat.params["policy"])


def handed_to_bodies(equation: FlatEquation) -> Sequence[Variable | None]:
  """For the first inputs of its bodies, the operand that each always is, if there is one."""
  if equation.primitive == "scan":
    layout = scan_layout(equation.equation)
    changing = {*layout.states, *layout.inputs}
    return [None if i in changing else x for i, x in enumerate(equation.operands)]
  if equation.primitive == "cond":
    return equation.operands[1:]
  return equation.operands if equation.primitive in PLAIN_CALLS else []


def axes_of_our_softmax(equation: FlatEquation) -> tuple[int, ...] | None:
  """If the equation is a call of `nn.softmax`'s formula."""
  if equation.primitive not in ("jit", "custom_jvp_call") or len(equation.operands) != 1:
    return None
  (body,) = bodies(equation.equation)
  file = os.path.join(os.path.dirname(os.path.dirname(__file__)), "nn", "reductions.py")
  if body.function != "_normalise" or not body.location.startswith(file):
    return None
  inside = equation.body().equations
  peak = next(each for each in inside if each.primitive in ("reduce_max", "reduce"))
  # Short rows are cut into columns first, and `vmap` may have moved axes.
  if any(each.primitive in ("split", "transpose") for each in inside):
    return None
  return tuple(peak.params["axes" if peak.primitive == "reduce_max" else "dimensions"])


def counted_threefry_shape(equation: FlatEquation) -> tuple[int, ...] | None:
  """If it draws 32 bits for each index of a shape, as JAX's default generator does."""
  if equation.primitive != "random_bits" or str(equation.operands[0].type.dtype) != "key<fry>":
    return None
  with equation.equation.ctx.manager:
    is_counted = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
  return equation.params["shape"] if is_counted and equation.params["bit_width"] == 32 else None
