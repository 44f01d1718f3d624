"""Rewrites a jaxpr, and the bodies inside it.

Calls to `jit` are inlined for the search, because attention is spread over several of JAX's own. A
call that no rewrite touches is then bound whole again, so its trace stays cached.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import jax

from jax_ext._src import jaxprs, origins
from jax_ext._src.fused.operation import Enclosing
from jax_ext._src.jaxprs import FlatEquation, FlatProgram
from jax_ext._src.rewrite import attention, loops, random_bits, replacing
from jax_ext._src.rewrite.facts import Fact, Facts
from jax_ext._src.rewrite.findings import NearMiss, Replacement, Rewrite
from jax_ext._src.rewrite.replacing import Replacements
from jax_ext._src.rewrite.tracking import Tracker

Function = Callable[..., Sequence[jax.Array]]
# Others, such as those with custom derivatives, keep their bodies.
_LOOKED_INTO = {"jit", "remat2", "scan", "while", "cond", "shard_map"}


class Rewritten(NamedTuple):
  run: Function | None  # None if nothing has changed.
  findings: list[Rewrite]


class Rewriter:
  """For one traced function. A body that it meets twice is rewritten once."""

  def __init__(self, enclosing: Enclosing, at_any_size: bool) -> None:
    self._enclosing, self._at_any_size = enclosing, at_any_size
    self._primitives: dict[jaxprs.Jaxpr, set[str]] = {}
    self._bodies: dict[object, tuple[jaxprs.ClosedJaxpr | None, list[Rewrite]]] = {}

  def rewrite(self, closed: jaxprs.ClosedJaxpr, given: Sequence[Fact] = ()) -> Rewritten:
    """`given` has what is known of its first inputs."""
    if not self._is_promising(closed.jaxpr):
      return Rewritten(None, [])
    facts = Facts()
    inputs = jaxprs.input_variables(closed)
    for variable, fact in zip(inputs, given, strict=False):
      facts.set_input(variable, fact)

    def inlines(call: FlatEquation) -> bool:
      if not jaxprs.can_inline(call.equation) or jaxprs.axes_of_our_softmax(call):
        return False
      return self._in_bodies(call, facts)[0] is None

    program = jaxprs.outline(closed, inputs, inlines, facts.add)
    replacements, findings = self._search(program, facts)
    run = functools.partial(replacing.run, program, replacements) if replacements else None
    return Rewritten(run, findings)

  def _search(self, program: FlatProgram, facts: Facts) -> tuple[Replacements, list[Rewrite]]:
    replacements: Replacements = {}
    findings: list[Rewrite] = []

    @contextlib.contextmanager
    def reported(kind: Literal["attention", "loop"], first: FlatEquation) -> Iterator[None]:
      reason = None
      try:
        yield
      except NearMiss as error:
        reason = str(error)
      findings.append(Rewrite(kind, origins.source_of(first), reason))

    tracker, readers = Tracker(program.equations, facts), replacing.readers(program)
    for equation in program.equations:
      replacement, inside = self._in_bodies(equation, facts)
      findings += inside
      if replacement:
        replacements[equation] = replacement
      elif equation.primitive == "scan":
        with reported("loop", equation):
          replacements[equation] = loops.replacement(equation, self._enclosing)
      for track in tracker.add(equation):
        with reported("attention", track.first):
          replacements[equation] = attention.replacement(
            track, equation, readers, self._enclosing, self._at_any_size
          )
          for mask in track.dropout_masks():
            replacements.update(random_bits.replacements(mask))
    return replacements, findings

  def _primitives_in(self, jaxpr: jaxprs.Jaxpr) -> set[str]:
    if jaxpr not in self._primitives:
      names = self._primitives[jaxpr] = {equation.primitive.name for equation in jaxpr.eqns}
      for equation in jaxpr.eqns:
        names.update(*(self._primitives_in(body.jaxpr) for body in jaxprs.closed_bodies(equation)))
    return self._primitives[jaxpr]

  def _is_promising(self, jaxpr: jaxprs.Jaxpr) -> bool:
    names = self._primitives_in(jaxpr)
    return "scan" in names or names >= {"dot_general", "exp"}

  def _in_bodies(
    self, equation: FlatEquation, facts: Facts
  ) -> tuple[Replacement | None, list[Rewrite]]:
    if equation.primitive not in _LOOKED_INTO:
      return None, []
    bodies = jaxprs.closed_bodies(equation.equation)
    if not any(self._is_promising(body.jaxpr) for body in bodies):
      return None, []
    if equation.primitive == "shard_map":
      return self._in_shard_map(equation, bodies[0])
    handed = jaxprs.handed_to_bodies(equation)
    known = tuple(facts.for_a_body(each) if each else None for each in handed)
    new_bodies, findings = [], []
    for body in bodies:
      if (body.jaxpr, known) not in self._bodies:
        run, own = self.rewrite(body, known)
        self._bodies[body.jaxpr, known] = run and jaxprs.traced_like(body, run), own
      new_body, own = self._bodies[body.jaxpr, known]
      new_bodies.append(new_body or body)
      findings += own
    if all(new is old for new, old in zip(new_bodies, bodies, strict=True)):
      return None, findings
    changed = jaxprs.with_bodies(equation.equation, new_bodies)
    return Replacement(equation.operands, functools.partial(jaxprs.bind, changed)), findings

  def _in_shard_map(
    self, equation: FlatEquation, body: jaxprs.ClosedJaxpr
  ) -> tuple[Replacement | None, list[Rewrite]]:
    """Its body can be traced only inside it."""
    outcomes = []

    def on_shards(*arrays: jax.Array) -> tuple[jax.Array, ...]:
      outcomes.append(self.rewrite(body))
      return tuple((outcomes[-1].run or jaxprs.as_function(body))(*arrays))

    sharded = jaxprs.shard_map_like(equation.equation, on_shards)
    traced = jax.make_jaxpr(sharded)(*(operand.type for operand in equation.operands))
    replacement = Replacement(equation.operands, jaxprs.as_function(traced))
    return outcomes[-1].run and replacement, outcomes[-1].findings
