"""`fuse`: our kernels under code that was not written for them."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

import jax

from jax_ext._src import jaxprs
from jax_ext._src.fused.operation import Enclosing
from jax_ext._src.nn import calculus
from jax_ext._src.rewrite import stand_ins
from jax_ext._src.rewrite.findings import Rewrite
from jax_ext._src.rewrite.prepared_array import is_prepared
from jax_ext._src.rewrite.walk import Rewriter

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Log:
  """Collects findings. A new one is a new key in `jit`'s cache, so it misses no cached trace."""

  def __init__(self) -> None:
    self.findings: list[Rewrite] = []


log = jax.make_user_context(None)


class Outcome(NamedTuple, Generic[Result]):
  result: Result
  findings: list[Rewrite]
  was_differentiated: bool  # Whether the function had taken a gradient already.


def run_rewritten(function: Callable[[], Result], at_any_size: bool = False) -> Outcome[Result]:
  """The function closes over its arguments, so those that are not arrays stay as they are."""
  enclosing = Enclosing.now()
  returned: list[Any] = []  # The result's structure, and its leaves but for the traced ones.

  def traced_leaves() -> list[jax.Array]:
    leaves, structure = jax.tree.flatten(function())
    returned.extend((structure, [None if isinstance(x, jax.core.Tracer) else x for x in leaves]))
    return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

  with calculus.with_plain_formulas(True):
    closed = jax.make_jaxpr(traced_leaves)()
  run, findings = Rewriter(enclosing, at_any_size).rewrite(closed)
  arrays = map(jaxprs.as_array, (run or jaxprs.as_function(closed))())
  structure, leaves = returned
  leaves = [next(arrays) if leaf is None else leaf for leaf in leaves]
  if log.value:
    log.value.findings += findings
  stacks = map(jaxprs.name_stack, closed.jaxpr.eqns)
  was_differentiated = not run and any("transpose(" in stack for stack in stacks)
  return Outcome(jax.tree.unflatten(structure, leaves), findings, was_differentiated)


def _run_with_prepared_arrays(
  function: Callable[..., Result], arguments: tuple[object, ...]
) -> Outcome[Result]:
  """Their products are replaced first. Attention and loops are then sought in what that gives."""
  if not any(map(is_prepared, jax.tree.leaves(arguments, is_prepared))):
    return run_rewritten(lambda: function(*arguments))
  served: list[Rewrite] = []
  # XLA cannot fuse small attention with the kernels on each side of it, so ours gains at any size.
  call = functools.partial(stand_ins.call, function, arguments, served.append)
  outcome = run_rewritten(call, at_any_size=True)
  if log.value:
    log.value.findings += served
  return outcome._replace(findings=served + outcome.findings)


def _apply(function: Callable[..., Result], args: Any, kwargs: Any) -> Result:
  return function(*args, **kwargs)


def _run_with_nnx_state(call: tuple[Any, ...]) -> Outcome[Any]:
  """NNX lets a function change its modules only in the trace that made them.

  `call` has the function, which may be a module too, and its positional and keyword arguments.
  """
  nnx = sys.modules.get("flax.nnx")

  def is_stateful(node: object) -> bool:
    return nnx is not None and isinstance(node, (nnx.Module, nnx.Object, nnx.Variable))

  def is_whole(node: object) -> bool:
    return is_stateful(node) or is_prepared(node)

  leaves, structure = jax.tree.flatten(call if nnx else (), is_whole)
  if not nnx or not (nodes := list(filter(is_stateful, leaves))):
    return _run_with_prepared_arrays(_apply, call)
  graph, state = nnx.split(nodes)
  others = [None if is_stateful(leaf) else leaf for leaf in leaves]

  def on_copies(state: object, others: list[object]) -> tuple[Any, Any]:
    copies = nnx.merge(graph, state, copy=True)
    waiting = iter(copies)
    own = (next(waiting) if is_stateful(a) else b for a, b in zip(leaves, others, strict=True))
    return _apply(*jax.tree.unflatten(structure, own)), nnx.state(copies)

  outcome = _run_with_prepared_arrays(on_copies, (state, others))
  result, new_state = outcome.result
  before = dict(nnx.to_flat_state(state))

  def has_changed(path: object, new: Any) -> bool:
    pairs = zip(jax.tree.leaves(before.get(path)), jax.tree.leaves(new), strict=False)
    return path not in before or any(old is not now for old, now in pairs)

  if changed := [each for each in nnx.to_flat_state(new_state) if has_changed(*each)]:
    nnx.update(nodes, nnx.from_flat_state(changed))
  return outcome._replace(result=result)


def _why_nothing(name: str, outcome: Outcome[Any]) -> str:
  title = f"jax_ext.fuse rewrote nothing in {name}"
  if outcome.was_differentiated:
    return f"{title}, which takes a gradient. Move fuse inside: jax.grad(jax_ext.fuse(loss))"
  if not outcome.findings:
    return f"{title}: it found no scan, and no softmax between two products"
  return "\n  ".join([f"{title}:", *dict.fromkeys(map(str, outcome.findings))])


def fuse(f: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
  """Runs the attention and the recurrent loops in ``f`` on our kernels.

  It traces ``f``, and finds them by what they compute, however they are written. Code is rewritten
  only where that gives the same values and gradients, to rounding, and is faster.
  :func:`explain` lists what was rewritten, and why anything else was not.

  The new function also takes weights from :func:`prepare` in place of the original ones.

  Args:
    f: a function that :func:`jax.jit` could trace. Its arguments need not be arrays. Apply ``jit``,
      ``grad`` and ``vmap`` to the result.

  Returns:
    A function with the same signature. It warns once if it rewrites nothing.

  Examples:
    >>> def attend(q, k, v):
    ...   return jax.nn.softmax(q @ k.T / 8) @ v
    >>> x = jnp.ones((256, 64))
    >>> report = jax_ext.explain(jax_ext.fuse(attend), x, x, x)
    >>> [(each.kind, each.reason) for each in report.rewrites]
    [('attention', None)]
  """
  if not callable(f):
    raise TypeError(f"f: expected a function, got {type(f).__name__}")
  may_warn = True

  @functools.wraps(f, updated=())
  def fused(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
    nonlocal may_warn
    outcome = _run_with_nnx_state((f, args, kwargs))
    if may_warn and not log.value:
      may_warn = False
      if all(finding.reason for finding in outcome.findings):
        warnings.warn(_why_nothing(getattr(f, "__name__", type(f).__name__), outcome), stacklevel=2)
    return outcome.result

  return fused
