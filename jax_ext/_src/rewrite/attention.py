"""Decides whether attention that has been found is rewritten."""

import functools
from collections.abc import Iterator

from jax_ext._src import checks, compat, jaxprs, settings
from jax_ext._src.fused import primitives
from jax_ext._src.fused.call import Call as FusedCall
from jax_ext._src.fused.cost import Estimate, Work
from jax_ext._src.fused.operation import REFERENCE, Enclosing
from jax_ext._src.fused.selection import Refused
from jax_ext._src.jaxprs import FlatEquation
from jax_ext._src.rewrite import attention_options
from jax_ext._src.rewrite.attention_call import Call, fused_attention
from jax_ext._src.rewrite.findings import NearMiss, Replacement
from jax_ext._src.rewrite.replacing import Readers
from jax_ext._src.rewrite.tracking import Track


def _fused_calls(jaxpr: jaxprs.Jaxpr) -> Iterator[jaxprs.Equation]:
  for equation in jaxpr.eqns:
    if equation.primitive is primitives.PRIMITIVES["forward"]:
      yield equation
    for body in jaxprs.bodies(equation):
      yield from _fused_calls(body.jaxpr)


def _check_has_a_kernel(jaxpr: jaxprs.Jaxpr) -> None:
  if (equation := next(_fused_calls(jaxpr), None)) is None:
    raise NearMiss(f"the default implementation is {REFERENCE!r}")
  call: FusedCall = equation.params["call"]
  backend, declined = call.select(call.named(jaxprs.input_types(equation)))
  if backend is None:
    own = (each for each in call.operation.backends if each.runs_on(call.problem.target.platform))
    raise NearMiss(f"ours would run in plain JAX too: {declined[next(own).name]}")


def _why_no_gain(call: Call, enclosing: Enclosing) -> str | None:
  """Weighs what a rewrite adds to the kernel's work against the logits that it does not store."""
  pairs, width = call.pairs * enclosing.examples, call.size_of(call.width)
  if checks.is_symbolic(pairs * width):
    return None
  rows = pairs // max(call.size_of(call.keys), 1)
  kernel = {
    "the call": Work(handoffs=2, calls=1),
    "the check for hidden rows": Work(handoffs=8 if call.may_hide_a_row else 0),
    "copying its operands": rows * Work(vectors=10, bytes=3 * 4 * width),
  }
  return Estimate(kernel, Work(vectors=1.5 * pairs)).why_plain_is_better()


def replacement(
  track: Track, last: FlatEquation, readers: Readers, enclosing: Enclosing, at_any_size: bool
) -> Replacement:
  """Gives the result of the attention's last equation, or raises `NearMiss`."""
  if track.fault:
    raise NearMiss(track.fault)
  for equation in track.equations - {last}:
    if not track.equations.issuperset(readers[equation.results[0]]):
      raise NearMiss("its logits or weights are also used elsewhere, or returned")
  call, arrays = attention_options.call_for(track, last.results[0].type)
  if not at_any_size and not settings.asks_for("cpu") and (why := _why_no_gain(call, enclosing)):
    raise NearMiss(why)
  operands = [array.variable for array in arrays]
  try:
    traced = fused_attention.trace(call, enclosing, *(operand.type for operand in operands))
  except (compat.ShardingTypeError, Refused) as error:
    raise NearMiss(f"ours cannot take its arrays: {error}") from None
  _check_has_a_kernel(traced.jaxpr.jaxpr)
  return Replacement(operands, functools.partial(fused_attention, call, enclosing))
