"""A jaxpr and all those nested in it, as one list of nodes."""

import dataclasses
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from jax_ext._src import compat

_JAX = os.path.dirname(jax.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# These of ours only hand a call on to other code.
_RELAYS = (
  os.path.dirname(__file__),
  *(os.path.join(_OURS, "_src", "adapters", name) for name in ("patching.py", "hooks.py")),
)


@dataclasses.dataclass(eq=False)
class Node:
  """An equation. Its inputs are the nodes that made them, constants, or None where unknown.

  Inside a scan, the scan stands for the maker of its carries and of what all steps share.
  """

  equation: core.JaxprEqn
  inputs: list[Any]
  name_stack: str
  source: str  # The user's file and line.
  is_ours: bool  # Whether jax_ext's code made it.
  framework_files: tuple[str, ...]  # Those between the user's line and it, as "flax/linen/x.py".
  repeats: int  # How often the scans around it run it.
  # If it gives the result of a library's function: that function's name and first argument.
  result_of: tuple[str, Any] | None = None

  @property
  def primitive(self) -> str:
    return self.equation.primitive.name


def _is_library(file: str) -> bool:
  standard = file.startswith(_STANDARD_LIBRARY) and "site-packages" not in file
  return standard or file.startswith((_JAX, _OURS))


def _in_a_framework(file: str) -> str | None:
  for name in ("flax", "keras", "equinox"):
    for folder in getattr(sys.modules.get(name), "__path__", ()):
      if file.startswith(folder + os.sep):
        return name + file.removeprefix(folder).replace(os.sep, "/")
  return None


def _origin(equation: core.JaxprEqn, last: Node | None) -> tuple[str, bool, tuple[str, ...]]:
  """Some versions of JAX keep no user's line for inlined functions: the last one seen stands in."""
  is_ours, files = False, []
  for file, line in compat.frames(equation):
    if inside := _in_a_framework(file):
      files.append(inside)
    elif not _is_library(file):
      return f"{file}:{line}", is_ours, tuple(files)
    is_ours |= file.startswith(_OURS) and not file.startswith(_RELAYS)
  if last is None:
    return "unknown", is_ours, tuple(files)
  return last.source, is_ours, tuple(files) or last.framework_files


def walk(jaxpr: core.Jaxpr) -> Iterator[Node]:
  """Every equation, each after those that it depends on."""
  yield from _walk(jaxpr, [None] * len(jaxpr.invars), [], None, False)


def _loop_inputs(loop: Node, body: core.Jaxpr) -> list[Any]:
  if loop.primitive != "scan":
    return [None] * len(body.invars)
  pairs: Any = zip(loop.equation.invars, body.invars, strict=True)
  return [loop if outer.aval.ndim == inner.aval.ndim else None for outer, inner in pairs]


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

  node = caller
  for equation in jaxpr.eqns:
    source, is_ours, files = _origin(equation, node)
    names, repeats = str(equation.source_info.name_stack), 1
    if caller is not None:
      names = "/".join(filter(None, (caller.name_stack, names)))
      repeats = caller.repeats * (
        caller.equation.params["length"] if caller.primitive == "scan" else 1
      )
      if in_library:  # Its trace is cached, with the lines of whoever called it first.
        source, is_ours, files = caller.source, caller.is_ours or is_ours, caller.framework_files
    node = Node(equation, list(map(maker, equation.invars)), names, source, is_ours, files, repeats)
    yield node
    results: list[Any] = [node] * len(equation.outvars)
    for inner in core.jaxprs_in_params(equation.params):
      function, _, file = (inner.debug_info.func_src_info or "").partition(" at ")
      library = _is_library(file) and (in_library or node.primitive == "jit")
      is_call = node.primitive not in ("scan", "while", "cond") and len(inner.invars) == len(
        node.inputs
      )
      returned: list[Any] = []
      given = node.inputs if is_call else _loop_inputs(node, inner)
      yield from _walk(inner, given, returned, node, library)
      if is_call and len(returned) == len(results):
        results = returned
        if library and results and node.inputs and isinstance(results[0], Node):
          results[0].result_of = function.lstrip("_"), node.inputs[0]
    makers.update(zip(equation.outvars, results, strict=True))
  outputs.extend(map(maker, jaxpr.outvars))
