"""Says what a function would run, without running it."""

import collections
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import partial_eval

from jax_ext._src import checks, fused
from jax_ext._src.explain import advice, graph
from jax_ext._src.explain.report import FusedCall, Report
from jax_ext._src.operation import PLATFORMS, REFERENCE, choose_backend, default_platform

_STAGES = {fused.forward_p: "forward", fused.backward_p: "backward", fused.tangent_p: "tangent"}


def _describe(node: graph.Node, platform: str) -> FusedCall:
  call: fused.Call = node.equation.params["call"]
  operation, stage = call.operation, _STAGES[node.equation.primitive]
  types = call.named([atom.aval for atom in node.equation.invars])
  example, examples = call.example(types), math.prod(call.mapped_shape(types))
  backend, declined = choose_backend(operation, example, platform), {}
  for faster in operation.backends:
    if faster is backend:
      break
    reason = faster.why_not(operation, example, platform) or faster.why_not_installed()
    declined[faster.name] = reason or f"the call names {operation.implementation!r}"
  shapes = {**types, **fused.result_shapes(node.equation.primitive, call, types)}
  if backend and (reason := backend.why_not_this_pass(operation, shapes)):
    declined[backend.name], backend = reason, None
  if stage == "tangent":
    backend, declined = (
      None,
      {each.name: "forward mode runs in plain JAX" for each in operation.backends[:1]},
    )
  backward = stage != "forward"
  saved = {n: x for n, x in operation.kept(example).items() if n not in call.unused}
  keeps = call.training and stage == "forward"
  return FusedCall(
    operation=operation.kind,
    stage=stage,
    name_stack=node.name_stack,
    source=node.source,
    shapes={name: types[name].str_short(short_dtypes=True) for name in call.operands},
    backend=backend.name if backend else REFERENCE,
    declined=declined,
    flops=examples * float(operation.flops(example, backward)),
    scratch_bytes=backend.scratch_bytes(operation, example, backward)
    if backend
    else examples * operation.reference_bytes(example),
    saved_bytes=keeps * examples * sum(x.size * x.dtype.itemsize for x in saved.values()),
    repeats=node.repeats,
  )


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> Report:
  """Traces `fn(*args)` and reports its fused calls, its primitives, and what could be better.

  Args:
    fn: any function that `jax.jit` could compile.
    *args: pytrees of arrays or of `jax.ShapeDtypeStruct`s.
    platform: "cpu", "cuda", "rocm" or "tpu", present or not. The default is JAX's.

  Returns:
    A report that prints as tables. It has `calls`, `primitives`, `primitives_by_source` and
    `advice`.

  Example:
    >>> x = jax.ShapeDtypeStruct((1, 4096, 8, 64), jnp.float32)
    >>> jax_ext.explain(nn.dot_product_attention, x, x, x, platform="rocm").calls[0].backend
    'blockwise'
    >>> jax_ext.explain(lambda x: jnp.log(nn.softmax(x)), x).advice[0].use
    'nn.log_softmax'
  """
  platform = (
    default_platform() if platform is None else checks.choice("platform", platform, PLATFORMS)
  )
  jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
  # Advice is about all that was written, and the rest about what would run.
  live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
  nodes = list(graph.walk(live))
  by_source: dict[str, collections.Counter[str]] = {}
  for node in nodes:
    by_source.setdefault(node.source, collections.Counter())[node.primitive] += 1
  return Report(
    platform=platform,
    calls=[_describe(node, platform) for node in nodes if node.equation.primitive in _STAGES],
    primitives=collections.Counter(node.primitive for node in nodes),
    primitives_by_source=by_source,
    advice=advice.advise(graph.walk(jaxpr)),
  )
