"""Follows weights through a jaxpr and its bodies, and replaces the equations that use them.

`prepare` reads the uses that this records, and `fuse` runs the replacements. A prepared matrix is
several arrays, so a loop or a call that takes one is built again through JAX's public functions.
"""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.custom_derivatives import SymbolicZero

from jax_ext._src import jaxprs
from jax_ext._src.dense import storage
from jax_ext._src.jaxprs import FlatEquation, Variable
from jax_ext._src.rewrite import axes, gelu, lookups, products, replacing, views
from jax_ext._src.rewrite.findings import NearMiss, Replacement
from jax_ext._src.rewrite.views import Obstacle, Value, View

Values = list[Value]


class Walk:
  """One jaxpr, some of whose inputs are views. Call it to run it."""

  def __init__(self, closed: jaxprs.ClosedJaxpr, given: Sequence[View | None]) -> None:
    inputs = jaxprs.input_variables(closed)
    program = jaxprs.outline(closed, inputs, lambda call: jaxprs.can_inline(call.equation))
    self._readers = replacing.readers(program)
    self._replacements: replacing.Replacements = {}
    self._views = {x: view for x, view in zip(inputs, given, strict=True) if view}
    for equation in program.equations:
      read = [self._views.get(operand) for operand in equation.operands]
      try:
        if any(read):
          self._follow(equation, read)
      except NearMiss as reason:
        for view in filter(None, read):
          view.weight.obstacles.append(Obstacle(equation, str(reason)))

    # For each output that is one of the given views, which one it is.
    self.passed_on: dict[int, int] = {}
    for place, output in enumerate(program.outputs):
      if output in self._views:
        view = self._views[output]
        same = (i for i, x in enumerate(inputs) if given[i] == view and x.type == output.type)
        if (origin := next(same, None)) is None:
          view.weight.obstacles.append(Obstacle(output.producer, "it is returned in another form"))
        else:
          self.passed_on[place] = origin
    self._outputs = program.outputs
    self._program = program._replace(
      inputs=[view.source if view else x for x, view in zip(inputs, given, strict=True)],
      outputs=[output for output in program.outputs if output not in self._views],
    )

  def __call__(self, *inputs: Value) -> Values:
    arrays = map(jaxprs.as_array, replacing.run(self._program, self._replacements, *inputs))
    return [None if output in self._views else next(arrays) for output in self._outputs]

  def _follow(self, equation: FlatEquation, read: list[View | None]) -> None:
    name, first = equation.primitive, read[0]
    if name in _REBUILDERS:
      self._enter(equation, read)
    elif name == "dot_general":
      if all(read):
        raise NearMiss("it is multiplied by another large weight")
      side, view = next((i, view) for i, view in enumerate(read) if view)
      use, replacements = products.replacements(equation, side, view, self._readers)
      view.weight.uses.append(use)
      self._replacements |= replacements
      if view.weight.rounds_activations:
        self._replacements |= gelu.replacements(equation.operands[1 - side], self._readers)
    elif first and (results := views.after(equation, first)):
      self._views.update(zip(equation.results, results, strict=True))
    elif first and name in lookups.PRIMITIVES:
      use, self._replacements[equation] = lookups.replacement(equation, first)
      first.weight.uses.append(use)
    else:
      raise NearMiss(f"`{name}` reads it")

  def _enter(self, equation: FlatEquation, read: list[View | None]) -> None:
    is_scan = equation.primitive == "scan"
    scanned = jaxprs.scanned_inputs(equation.equation) if is_scan else [False] * len(read)
    inner = [
      view and view.inside(Variable(view.source.type), is_scanned=is_scanned)
      for view, is_scanned in zip(read, scanned, strict=True)
    ]
    for view, is_scanned in zip(read, scanned, strict=True):
      if view:
        cut = axes.finest(*(layer.axis for layer in view.layers), *view.axes[:is_scanned])
        view.weight.layer_axes.append((equation, cut))
    rebuilt, passed_on = _REBUILDERS[equation.primitive](equation, inner)
    for result, operand in passed_on.items():
      view, before, after = read[operand], equation.operands[operand], equation.results[result]
      if view and before.shape == after.shape:
        self._views[after] = view
      elif view:
        view.weight.obstacles.append(Obstacle(equation, "a loop returns it at every step"))

    def run(*values: Value) -> Values:
      waiting = iter(values)

      def take(view: View | None, is_scanned: bool) -> Value:
        if view is None:
          return next(waiting)
        steps, rest = (view.axes[:1], view.axes[1:]) if is_scanned else ((), view.axes)
        stack = view.stacked(axes.finest(*rest))
        leading = (*steps, stack) if stack else steps
        return view.matrix(leading, *(next(waiting) for _ in view.operands))

      return rebuilt(list(map(take, read, scanned)))

    groups = (
      view.operands if view else [x] for x, view in zip(equation.operands, read, strict=True)
    )
    self._replacements[equation] = Replacement([x for group in groups for x in group], run)


# A function from an equation's operands to its results, and the results that are operands.
Rebuilt = tuple[Callable[[Values], Values], dict[int, int]]


def _picked(values: Sequence[Value], places: Sequence[int]) -> Values:
  return [values[place] for place in places]


def _with(values: Values, places: Sequence[int], new: Sequence[Value]) -> Values:
  changes = dict(zip(places, new, strict=True))
  return [changes.get(place, old) for place, old in enumerate(values)]


def _only_constant(
  loop: FlatEquation, given: Sequence[View | None], states: dict[int, int], body: Walk
) -> None:
  """Weights may be among a loop's states if it hands them on unchanged.

  `states` has the place of each among the body's inputs, by its place among the outputs.
  """
  for output, state in states.items():
    origin = body.passed_on.get(output)
    if origin != state:
      for view in filter(None, (given[state], None if origin is None else given[origin])):
        view.weight.obstacles.append(Obstacle(loop, "it is a state that a loop changes"))


def _scan(scan: FlatEquation, given: list[View | None]) -> Rebuilt:
  layout = jaxprs.scan_layout(scan.equation)
  body = Walk(layout.body, given)
  carried = dict(zip(layout.finals, layout.states, strict=True)) | layout.unchanged
  _only_constant(scan, given, carried, body)
  finals = [final for final, state in carried.items() if not given[state]]
  states = [carried[final] for final in finals]

  def run(operands: Values) -> Values:
    def step(now: Values, inputs: Values) -> tuple[Values, Values]:
      results = body(*_with(operands, [*states, *layout.inputs], [*now, *inputs]))
      return _picked(results, finals), _picked(results, layout.outputs)

    last, outputs = jax.lax.scan(
      step,
      _picked(operands, states),
      _picked(operands, layout.inputs),
      length=layout.steps,
      reverse=layout.reverse,
      unroll=scan.params["unroll"],
    )
    return _with([None] * len(scan.results), [*finals, *layout.outputs], [*last, *outputs])

  # An input that becomes a state, or the other way round, has been reported as an obstacle.
  return run, body.passed_on


def _while(loop: FlatEquation, given: list[View | None]) -> Rebuilt:
  layout = jaxprs.while_layout(loop.equation)
  test = Walk(layout.test, _picked(given, layout.test_operands))
  step = Walk(layout.step, for_step := _picked(given, layout.step_operands))
  _only_constant(
    loop, for_step, dict(enumerate(map(layout.step_operands.index, layout.states))), step
  )
  states = [state for state in layout.states if not given[state]]

  def run(operands: Values) -> Values:
    def filled(now: Values, places: list[int]) -> Values:
      return _picked(_with(operands, states, [x for x in now if x is not None]), places)

    return jax.lax.while_loop(
      lambda now: test(*filled(now, layout.test_operands))[0],
      lambda now: step(*filled(now, layout.step_operands)),
      [None if given[state] else operands[state] for state in layout.states],
    )

  return run, {result: layout.step_operands[i] for result, i in step.passed_on.items()}


def _cond(cond: FlatEquation, given: list[View | None]) -> Rebuilt:
  branches = [Walk(body, given[1:]) for body in jaxprs.closed_bodies(cond.equation)]
  if any(branch.passed_on != branches[0].passed_on for branch in branches):
    raise NearMiss("`cond` chooses between it and another array")
  if "branches_platforms" in cond.params:  # The branches for other platforms may not compile here.
    raise NearMiss("`platform_dependent` reads it")
  passed_on = {result: 1 + operand for result, operand in branches[0].passed_on.items()}
  return lambda operands: jax.lax.switch(operands[0], branches, *operands[1:]), passed_on


def _checkpoint(remat: FlatEquation, given: list[View | None]) -> Rebuilt:
  body = Walk(jaxprs.closed_bodies(remat.equation)[0], given)
  return lambda operands: jaxprs.checkpoint_like(remat.equation, body)(*operands), body.passed_on


def _custom_derivative(call: FlatEquation, given: list[View | None]) -> Rebuilt:
  """The value comes from the body. The derivative's rule expects arrays, so it gets them."""
  body = Walk(jaxprs.closed_bodies(call.equation)[0], given)
  if body.passed_on:
    raise NearMiss("a function with a custom derivative returns it")
  weights = [place for place, view in enumerate(given) if view]
  others = [place for place, view in enumerate(given) if not view]

  @jax.custom_jvp
  def run(operands: Values) -> Values:
    return body(*operands)

  @functools.partial(run.defjvp, symbolic_zeros=True)
  def _(primals: tuple[Values], tangents: tuple[Values]) -> tuple[Values, Values]:
    arrays = [
      jaxprs.typed_like(view.unpacked(value), operand.type) if view else value
      for view, value, operand in zip(given, *primals, call.operands, strict=True)
    ]
    moving = [place for place in others if not isinstance(tangents[0][place], SymbolicZero)]

    def original(*moved: jax.Array) -> Values:
      return jaxprs.bind(call.equation, *_with(arrays, moving, moved))

    return run(*primals), jax.jvp(original, _picked(arrays, moving), _picked(*tangents, moving))[1]

  def with_frozen_weights(operands: Values) -> Values:
    frozen = jax.tree.map(storage.frozen, _picked(operands, weights))
    return run(_with(operands, weights, frozen))

  return with_frozen_weights, {}


_REBUILDERS: dict[str, Callable[[FlatEquation, list[View | None]], Rebuilt]] = {
  "scan": _scan,
  "while": _while,
  "cond": _cond,
  "remat2": _checkpoint,
  **dict.fromkeys(jaxprs.CUSTOM_RULES, _custom_derivative),
}
