"""An array of any shape, stored as a prepared matrix. This is a stored format.

Its *layout* says what each axis is to the matrix: `i` for inputs, `o` for outputs and `s` for a
stack of layers, each with its size. The kernel of `x @ w.T` is "o1536 i384", and one that splits
heads is "i384 o12 o32". An axis may have several parts, as "s3o128" has, and one of size 1 is "1".
The matrix has the parts of each role in the order in which the array has them.

Leading axes that only stack layers are left out of the layout. They lead the matrix too, so `scan`,
`vmap` and `tree.map` can take them off.
"""

import dataclasses
import re
from collections.abc import Collection
from typing import NamedTuple, NoReturn, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._src.dense import pytrees
from jax_ext._src.dense.weights import PreparedMatrix
from jax_ext._src.rewrite import axes
from jax_ext._src.rewrite.axes import Atom, Axes, Axis

VERSION = 1


class Roles(NamedTuple):
  """What the atoms of an array are to its matrix."""

  array: Axes
  stack: Axes  # The matrix's leading axes.
  inputs: Axis
  outputs: Axis

  @property
  def matrix(self) -> Axes:
    return (*self.stack, self.inputs, self.outputs)


def layout_of(array: Axes, inputs: Collection[Atom], outputs: Collection[Atom]) -> tuple[int, str]:
  """The number of leading axes that only stack layers, and the layout of the rest."""

  def part(atom: Atom) -> str:
    return f"{'i' if atom in inputs else 'o' if atom in outputs else 's'}{atom.size}"

  words = ["".join(map(part, axes.finest(axis))) or "1" for axis in array]
  leading = next(i for i, word in enumerate(words) if re.search("[io]", word))
  return leading, " ".join(words[leading:])


def roles_in(leading: tuple[int, ...], layout: str) -> Roles:
  stack = tuple(map(axes.new_axis, leading))
  parts = [
    [(role, Atom(int(size))) for role, size in re.findall(r"([sio])(\d+)", word)]
    for word in layout.split()
  ]

  def having(wanted: str) -> Axis:
    return tuple(atom for axis in parts for role, atom in axis if role == wanted)

  array = (*stack, *(tuple(atom for _, atom in axis) for axis in parts))
  return Roles(array, (*stack, *((atom,) for atom in having("s"))), having("i"), having("o"))


@pytrees.stored_pytree("jax_ext")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PreparedArray(pytrees.Prepared):
  """What :func:`prepare` puts in an array's place. It is a pytree, and valid on any device.

  Only a function from :func:`fuse` can compute with it. ``shape`` and ``dtype`` are the array's,
  and ``unpack()`` gives the rounded array.

  Examples:
    >>> w, x = jnp.ones((256, 128)), jnp.ones(128)
    >>> prepared = jax_ext.prepare(jnp.matmul, w, x, dtype=jnp.bfloat16)
    >>> prepared.shape, prepared.layout, bool((prepared.unpack() == w).all())
    ((256, 128), 'o256 i128', True)
  """

  _ARRAYS = ("matrix_v1",)

  matrix_v1: PreparedMatrix
  layout: str
  given_type: str
  version: int = VERSION
  label: pytrees.Label = pytrees.Label()

  def _purpose(self) -> str:
    return f"layout {self.layout}"

  def _matrices(self) -> dict[str, jax.Array]:
    return self.matrix_v1._matrices()

  def _storage(self) -> str:
    return self.matrix_v1._storage()

  def __post_init__(self) -> None:
    if not self.label.text:  # The matrix has a label of its own, which names the storage.
      vars(self)["label"] = pytrees.Label(self._purpose().replace(" ", "_"))

  def roles(self) -> Roles:
    """With new atoms each time, since following an array's uses splits them."""
    if self.version != VERSION:
      raise ValueError(
        f"weights: expected version {VERSION} of prepared arrays, got {self.version}. "
        "Install a newer jax_ext, or prepare them again."
      )
    shape = self.matrix_v1.shape
    roles = roles_in(shape[: -2 - self.layout.count("s")], self.layout)
    if shape != (expected := tuple(map(axes.size_of, roles.matrix))):
      raise ValueError(
        f"weights: expected a matrix of shape {expected} for layout {self.layout!r}, got {shape}"
      )
    return roles

  @property
  def shape(self) -> tuple[int, ...]:
    return tuple(map(axes.size_of, self.roles().array))

  @property
  def dtype(self) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(self.given_type))

  def unpack(self) -> jax.Array:
    """The rounded array, in the type that it was given in."""
    roles = self.roles()
    return axes.arranged(self.matrix_v1.unpack(), roles.matrix, roles.array).astype(self.dtype)

  def __repr__(self) -> str:
    return f"PreparedArray({self.layout!r}, {self.matrix_v1!r})"

  def _refuse(self, *_: object, **__: object) -> NoReturn:
    raise TypeError(
      "weights: expected an array, got one from jax_ext.prepare. Pass the prepared weights as an "
      "argument of jax_ext.fuse(f), or call unpack() on this one."
    )

  __array__ = __jax_array__ = __matmul__ = __rmatmul__ = __getitem__ = astype = reshape = _refuse
  T = property(_refuse)


def is_prepared(node: object) -> TypeGuard[PreparedArray]:
  return isinstance(node, PreparedArray)
