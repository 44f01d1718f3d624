"""Runs a flat program with some of its equations replaced."""

import collections
from collections.abc import Mapping, Sequence

import jax

from jax_ext._src import jaxprs
from jax_ext._src.jaxprs import FlatEquation, FlatProgram, Variable
from jax_ext._src.rewrite.findings import Replacement

Readers = Mapping[Variable, Sequence[FlatEquation | None]]  # None stands for the outputs.
Replacements = dict[FlatEquation, Replacement]


def readers(program: FlatProgram) -> Readers:
  found: dict[Variable, list[FlatEquation | None]] = collections.defaultdict(list)
  for equation in program.equations:
    for operand in equation.operands:
      found[operand].append(equation)
  for output in program.outputs:
    found[output].append(None)
  return found


def run(program: FlatProgram, replacements: Replacements, *inputs: jax.Array) -> list[jax.Array]:
  def operands(equation: FlatEquation) -> Sequence[Variable]:
    return replacements[equation].operands if equation in replacements else equation.operands

  opened = {call for equation in replacements for call in equation.calls}
  for variable in (x for each in replacements.values() for x in each.operands):
    calls = variable.producer.calls if variable.producer else ()
    opened.update(call for call in calls if variable not in call.results)
  arrays = jaxprs.Environment(zip(program.inputs, inputs, strict=True))
  bound: set[FlatEquation] = set()

  def stays_whole(call: FlatEquation) -> bool:
    return call not in opened and all(x in arrays or x.value is not None for x in call.operands)

  for equation in jaxprs.needed_for(program.outputs, program.equations, operands):
    if not bound.isdisjoint(equation.calls):
      continue
    if call := next(filter(stays_whole, equation.calls), None):
      arrays.apply(call)
      bound.add(call)
    elif equation in replacements:
      with equation.context():
        results = replacements[equation].run(*(arrays[x] for x in operands(equation)))
      pairs = zip(equation.results, results, strict=True)
      arrays.update((variable, x) for variable, x in pairs if x is not None)
    else:
      arrays.apply(equation)
  return [arrays[output] for output in program.outputs]
