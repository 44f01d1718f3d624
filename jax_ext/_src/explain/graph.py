"""A jaxpr and all those nested in it, as one list of nodes."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from jax_ext._src import compat

_JAX = os.path.dirname(jax.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


@dataclasses.dataclass(eq=False)
class Node:
  """An equation. Its inputs are the nodes that made them, constants, or None where unknown."""

  equation: core.JaxprEqn
  inputs: list[Any]
  name_stack: str
  source: str  # The user's file and line.
  is_ours: bool  # Whether jax_ext's code made it.
  repeats: int  # How often the scans around it run it.
  # If it gives the result of a library's function: that function's name and first argument.
  result_of: tuple[str, Any] | None = None

  @property
  def primitive(self) -> str:
    return self.equation.primitive.name


def _is_library(file: str) -> bool:
  standard = file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
  return standard or file.startswith((_JAX, _OURS))


def _origin(equation: core.JaxprEqn, last_source: str) -> tuple[str, bool]:
  """Some versions of JAX keep no user's line for inlined functions: the last one seen stands in."""
  frames = compat.frames(equation)
  depth = next((i for i, (file, _) in enumerate(frames) if not _is_library(file)), len(frames))
  source = "{}:{}".format(*frames[depth]) if depth < len(frames) else last_source
  inner = [file for file, _ in frames[:depth] if file.startswith(_OURS)]
  return source, any(os.path.dirname(file) != os.path.dirname(__file__) for file in inner)


def walk(jaxpr: core.Jaxpr) -> Iterator[Node]:
  """Every equation, each after those that it depends on."""
  yield from _walk(jaxpr, [None] * len(jaxpr.invars), [], None, False)


def _walk(
  jaxpr: core.Jaxpr,
  inputs: Sequence[Any],
  outputs: list[Any],
  caller: Node | None,
  in_library: bool,
) -> Iterator[Node]:
  makers = dict(zip(jaxpr.invars, inputs, strict=True))

  def maker(atom: Any) -> Any:
    return atom.val if isinstance(atom, core.Literal) else makers.get(atom)

  source = caller.source if caller else "unknown"
  for equation in jaxpr.eqns:
    source, is_ours = _origin(equation, source)
    names, repeats = str(equation.source_info.name_stack), 1
    if caller is not None:
      names = "/".join(filter(None, (caller.name_stack, names)))
      repeats = caller.repeats * (
        caller.equation.params["length"] if caller.primitive == "scan" else 1
      )
      if in_library:  # Its trace is cached, with the lines of whoever called it first.
        source, is_ours = caller.source, caller.is_ours or is_ours
    node = Node(equation, list(map(maker, equation.invars)), names, source, is_ours, repeats)
    yield node
    results: list[Any] = [node] * len(equation.outvars)
    for inner in core.jaxprs_in_params(equation.params):
      function, _, file = (inner.debug_info.func_src_info or "").partition(" at ")
      library = _is_library(file) and (in_library or node.primitive == "jit")
      is_call = node.primitive not in ("scan", "while", "cond") and len(inner.invars) == len(
        node.inputs
      )
      returned: list[Any] = []
      yield from _walk(
        inner, node.inputs if is_call else [None] * len(inner.invars), returned, node, library
      )
      if is_call and len(returned) == len(results):
        results = returned
        if library and results and node.inputs and isinstance(results[0], Node):
          results[0].result_of = function.lstrip("_"), node.inputs[0]
    makers.update(zip(equation.outvars, results, strict=True))
  outputs.extend(map(maker, jaxpr.outvars))
