"""Follows the meaning of axes through reshapes and transposes.

Each axis of an array is a run of *atoms*. Joining axes joins their runs, and splitting one may
split an atom. An axis of size 1, or one along which an array only repeats, has none.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_ext._src.jaxprs import FlatEquation, Variable
from jax_ext._src.rewrite import facts


@dataclasses.dataclass(eq=False)
class Atom:
  size: int
  parts: tuple["Atom", ...] = ()  # Once any array has split it.


Axis = tuple[Atom, ...]
Axes = tuple[Axis, ...]


def new_axis(size: int) -> Axis:
  return () if size == 1 else (Atom(size),)


def finest(*axes: Iterable[Atom]) -> Axis:
  """The atoms of some axes, in order, as far as they have been split."""
  runs = (finest(atom.parts) if atom.parts else (atom,) for axis in axes for atom in axis)
  return tuple(atom for run in runs for atom in run)


def are_same(first: Iterable[Atom], second: Iterable[Atom]) -> bool:
  """Whether they have the same atoms, in any order."""
  return set(finest(first)) == set(finest(second))


def size_of(atoms: Iterable[Atom]) -> int:
  return math.prod(atom.size for atom in atoms)


def reshaped(axes: Axes, shape: Sequence[int]) -> Axes | None:
  """None if the new axes cut across the old ones."""
  waiting, result = list(finest(*axes)), []
  if size_of(waiting) != math.prod(shape):
    return None
  for size in shape:
    axis: list[Atom] = []
    while size_of(axis) != size:
      atom, missing = waiting.pop(0), size // size_of(axis)
      if missing % atom.size == 0:
        axis.append(atom)
      elif atom.size % missing == 0:
        atom.parts = Atom(missing), Atom(atom.size // missing)
        waiting[:0] = atom.parts
      else:
        return None
    result.append(tuple(axis))
  return tuple(result)


def after(equation: FlatEquation, axes: Axes) -> Axes | None:
  """The axes of the result, if the equation only moves or repeats elements."""
  shape = equation.results[0].shape
  if (places := facts.placement(equation)) is not None:
    placed = dict(zip(places, axes, strict=True))
    return tuple(placed.get(axis, ()) for axis in range(len(shape)))
  if equation.primitive == "reshape" and equation.params["dimensions"] is None:
    return reshaped(axes, shape)
  return None


def arranged(x: jax.Array, old: Axes, new: Axes) -> jax.Array:
  """The array with the same atoms in other axes. Axes beyond `old` stay as they are."""
  before, after, rest = finest(*old), finest(*new), x.shape[len(old) :]
  x = x.reshape((*(atom.size for atom in before), *rest))
  x = x.transpose((*(before.index(atom) for atom in after), *range(len(before), x.ndim)))
  return x.reshape((*map(size_of, new), *rest))


class Placed(NamedTuple):
  """An array, and what its axes mean."""

  variable: Variable
  axes: Axes

  @classmethod
  def beside(cls, variable: Variable, axes: Axes) -> "Placed":
    """The other operand of an elementwise operation on an array with these axes."""
    return cls(variable, tuple(() if n == 1 else axes[i] for i, n in enumerate(variable.shape)))

  @property
  def atoms(self) -> Axis:
    return finest(*self.axes)

  def source(self) -> "Placed":
    """The array from before it was transposed, repeated or widened, which a kernel can read."""
    producer = self.variable.producer
    if not producer or len(producer.operands) != 1:
      return self
    (operand,), axes = producer.operands, None
    if (places := facts.placement(producer)) is not None:
      axes = tuple(() if place is None else self.axes[place] for place in places)
    elif producer.primitive == "convert_element_type":
      is_narrow = operand.type.dtype in (jnp.bfloat16, jnp.float16)
      axes = self.axes if is_narrow and self.variable.type.dtype == jnp.float32 else None
    elif producer.primitive == "reshape" and producer.params["dimensions"] is None:
      # This is how `repeat` gives each query head its own copy of a key head.
      repeats = operand.producer and operand.producer.primitive == "broadcast_in_dim"
      axes = reshaped(self.axes, operand.shape) if repeats else None
    return self if axes is None else Placed(operand, axes).source()
