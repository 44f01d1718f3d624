"""Follows a weight through the equations that only rearrange it, cast it or take a layer of it.

Such a variable is a *view*. It is never computed: whatever reads it reads the prepared matrix.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jax_ext._src import jaxprs
from jax_ext._src.dense.weights import PreparedMatrix
from jax_ext._src.jaxprs import FlatEquation, Variable
from jax_ext._src.rewrite import axes
from jax_ext._src.rewrite.axes import Atom, Axes, Axis
from jax_ext._src.rewrite.prepared_array import Roles

# As a program runs: an array, a prepared matrix in a view's place, or None for a returned view.
Value = Any
_FLOATS = "bfloat16", "float16", "float32", "float64"


class Use(NamedTuple):
  """An equation that a prepared matrix can serve, if it has these inputs and outputs."""

  kind: Literal["product", "lookup"]
  equation: FlatEquation
  inputs: Axis
  outputs: Axis


class Obstacle(NamedTuple):
  equation: FlatEquation | None
  reason: str


@dataclasses.dataclass(eq=False)
class Weight:
  """An array that is prepared or could be, and all that a function does with it."""

  name: str
  axes: Axes
  roles: Roles | None = None  # Once it is prepared.
  rounds_activations: bool = False
  uses: list[Use] = dataclasses.field(default_factory=list)
  obstacles: list[Obstacle] = dataclasses.field(default_factory=list)
  layer_axes: list[tuple[FlatEquation, Axis]] = dataclasses.field(default_factory=list)

  def obstacle(self, inputs: Axis, outputs: Axis) -> Obstacle | None:
    """The first thing that a matrix with these inputs and outputs could not serve."""
    if self.obstacles:
      return self.obstacles[0]
    for use in self.uses:
      if not axes.are_same(use.inputs, inputs) or not axes.are_same(use.outputs, outputs):
        return Obstacle(use.equation, f"a {use.kind} runs along other axes")
    for equation, axis in self.layer_axes:
      if not set(axes.finest(axis)).isdisjoint(axes.finest(inputs, outputs)):
        return Obstacle(equation, "it is cut into layers along another axis")
    return None

  def in_order(self, atoms: Iterable[Atom]) -> Axis:
    """As the matrix has them."""
    wanted = set(axes.finest(atoms))
    return tuple(atom for atom in axes.finest(*self.axes) if atom in wanted)


class Layer(NamedTuple):
  """One place along an axis. The index is clipped, as `dynamic_slice` clips it."""

  axis: Axis
  place: Variable


@dataclasses.dataclass(frozen=True)
class View:
  weight: Weight
  source: Variable  # When the program runs, it holds a prepared matrix.
  source_atoms: Axis  # Those that the source still has. An enclosing scan has taken the others.
  axes: Axes
  layers: tuple[Layer, ...] = ()  # Yet to be taken from the source.

  @property
  def operands(self) -> list[Variable]:
    return [self.source, *(layer.place for layer in self.layers)]

  def stacked(self, atoms: Iterable[Atom]) -> Axis:
    """Those of the atoms that stack layers."""
    assert self.weight.roles
    present = set(axes.finest(atoms))
    return tuple(atom for atom in axes.finest(*self.weight.roles.stack) if atom in present)

  def matrix(self, leading: Axes, source: PreparedMatrix, *indices: jax.Array) -> PreparedMatrix:
    """From the values of `operands`, with the layers that remain in these leading axes."""
    rank, stack = len(source.shape) - 2, self.stacked(self.source_atoms)
    wanted = (*(layer.axis for layer in self.layers), *leading)

    def taken(x: jax.Array) -> jax.Array:
      x = jnp.reshape(x, (axes.size_of(stack), *x.shape[rank:]))
      x = axes.arranged(x, (stack,), wanted)
      for index in indices:
        x = jax.lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False)
      return x

    return jax.tree.map(taken, source) if rank or wanted else source

  def inside(self, source: Variable, *, is_scanned: bool) -> "View":
    """What a body sees of it. A scan's body gets one place along its first axis."""
    own = self.axes[1:] if is_scanned else self.axes
    return View(self.weight, source, axes.finest(*own), own)

  def unpacked(self, matrix: PreparedMatrix) -> jax.Array:
    """From the matrix that a body gets for it."""
    roles = self.weight.roles
    assert roles
    stack = self.stacked(self.source_atoms)
    stored = (*([stack] if stack else []), roles.inputs, roles.outputs)
    return axes.arranged(matrix.unpack(), stored, self.axes)


def is_float(variable: Variable) -> bool:
  return variable.type.dtype.name in _FLOATS


def moved(equation: FlatEquation, old: Axes) -> Axes | None:
  """The result's axes, if it has each of the operand's elements once."""
  if len(equation.operands) != 1 or len(equation.results) != 1:
    return None
  if math.prod(equation.results[0].shape) != math.prod(equation.operands[0].shape):
    return None
  return axes.after(equation, old)


def sliced_axis(shape: Sequence[int], sizes: Sequence[int]) -> int | None:
  """If a slice has one place along one axis, and all of the others."""
  cut = [axis for axis, (whole, part) in enumerate(zip(shape, sizes, strict=True)) if whole != part]
  return cut[0] if len(cut) == 1 and sizes[cut[0]] == 1 else None


def _number(index: int) -> Variable:
  return Variable(jax.typeof(index), value=index)


def places_taken(equation: FlatEquation) -> tuple[int, list[Variable]] | None:
  """If each result is one place along an axis: that axis, and each result's index."""
  if equation.primitive in ("split", "unstack"):
    axis, count = int(equation.params["axis"]), len(equation.results)
    is_even = len({each.shape for each in equation.results}) == 1
    takes_all = is_even and count == equation.operands[0].shape[axis]
    return (axis, [*map(_number, range(count))]) if takes_all else None
  if equation.primitive not in ("slice", "dynamic_slice"):
    return None
  cut = sliced_axis(equation.operands[0].shape, equation.results[0].shape)
  if cut is None:
    return None
  if equation.primitive == "slice":
    return cut, [_number(equation.params["start_indices"][cut])]
  return cut, [equation.operands[1 + cut]]


def after(equation: FlatEquation, view: View) -> list[View] | None:
  """The results, if they are views too. The equation's first operand is the view."""
  shape, result = equation.operands[0].shape, equation.results[0] if equation.results else None
  if result is None or not is_float(result):
    return None
  if equation.primitive in ("convert_element_type", "stop_gradient", *jaxprs.IDENTITIES):
    return [view]
  if equation.primitive in ("slice", "dynamic_slice") and result.shape == shape:
    return [view]
  if (new := moved(equation, view.axes)) is not None:
    return [dataclasses.replace(view, axes=new)]
  if not (places := places_taken(equation)):
    return None
  axis, indices = places
  before, beyond = view.axes[:axis], view.axes[axis + 1 :]
  if sum(map(bool, (*before, *beyond))) < 2:  # What is left is a row, not a layer.
    return None
  new = (*before, (), *beyond) if len(result.shape) == len(shape) else (*before, *beyond)
  return [
    dataclasses.replace(view, axes=new, layers=(*view.layers, Layer(view.axes[axis], index)))
    for index in indices
  ]
