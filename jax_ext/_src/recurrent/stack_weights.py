"""The one record in which a stack's weights travel, whichever way the caller stores them.

Making the record copies nothing, because the CPU kernels read each form in place. Code that needs
a particular form asks the record for it, and only then are arrays split, joined or unpacked.
"""

import enum
import itertools
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_ext._src.dense.quantization import Quantization
from jax_ext._src.fused.operation import Arrays
from jax_ext._src.recurrent import prepared
from jax_ext._src.recurrent.cells import Cell
from jax_ext._src.recurrent.layout import Layout
from jax_ext._src.recurrent.prepared import PreparedStack

# What the public functions take.
Weights = ArrayLike | Mapping[str, ArrayLike] | PreparedStack


class Form(enum.Enum):
  """How weights are stored. The names of the arrays are those of the kernels' buffers."""

  # One vector, "weights", as `layout` describes it.
  FLAT = enum.auto()
  # An array for each parameter, under PyTorch's name, such as "weight_ih_l0". A framework that
  # keeps each gate's matrix apart gives blocks of rows: "weight_ih_l0_0", "weight_ih_l0_1", ...
  NAMED = enum.auto()
  # "panels", with any "scales", "zero_points" and "biases", as `prepared` describes them.
  PREPARED = enum.auto()

  @staticmethod
  def of(operands: Container[str]) -> "Form":
    if "weights" in operands:
      return Form.FLAT
    return Form.PREPARED if "panels" in operands else Form.NAMED


def is_weights(name: str) -> bool:
  """Whether the operand of this name holds weights, in any form."""
  return name == "weights" or name in prepared.NAMES or name.startswith(("weight_", "bias_"))


class StackWeights(NamedTuple):
  """The weights of all the layers and directions of a stack, checked against its layout."""

  layout: Layout
  arrays: Arrays  # By the names that `Form` gives.
  mapped_axes: int = 0  # How many leading axes `vmap` has added to each array.
  # Whether the matrices are transposes of what a framework stores, so that a kernel needs a copy.
  transposed: bool = False
  original_dtype: str | None = None  # The type that prepared weights had before they were packed.
  quantization: Quantization | None = None  # For version 2 of prepared weights.
  run_length: int | None = None  # That of `rounding.rounded`, if they ask for rounded activations.

  @classmethod
  def from_argument(cls, cell: Cell, layout: Layout, weights: Weights) -> "StackWeights":
    """Checks the `weights` argument of a public function."""
    if isinstance(weights, PreparedStack):
      arrays = prepared.operands(cell, layout, weights)
      return cls(
        layout,
        arrays,
        original_dtype=weights.given_type,
        quantization=weights._quantization(),
        run_length=weights._run_length(),
      )
    if isinstance(weights, Mapping):
      return cls(layout, layout.named(weights))
    return cls(layout, {"weights": layout.flat(weights)})

  @classmethod
  def from_blocks(
    cls, layout: Layout, parameters: Mapping[str, Sequence[jax.Array]], transposed: bool
  ) -> "StackWeights":
    """From a framework's parameters by name, each as one block of rows or one for each gate."""
    arrays = {}
    for name, blocks in parameters.items():
      if len(blocks) == 1:
        arrays[name] = blocks[0]
      else:
        arrays |= {f"{name}_{number}": block for number, block in enumerate(blocks)}
    return cls(layout, arrays, transposed=transposed)

  @property
  def form(self) -> Form:
    return Form.of(self.arrays)

  def for_promotion(self) -> list[jax.Array | np.ndarray]:
    """What they bring to type promotion. The storage of prepared weights has no say in that."""
    if self.original_dtype:
      return [np.zeros(0, jnp.dtype(self.original_dtype))]
    return list(self.arrays.values())

  def substituted_in(self, operands: Arrays) -> Arrays:
    """A call's operands, with these weights in place of its own."""
    kept = {name: x for name, x in operands.items() if name in self.arrays or not is_weights(name)}
    return kept | self.arrays

  # Changes of form. Each returns the record itself if there is nothing to do.

  def unprepared(self, dtype: DTypeLike) -> "StackWeights":
    """Unpacks prepared weights to flat ones, in `dtype` or, from integers, at least float32."""
    if self.form is not Form.PREPARED:
      return self
    flat = prepared.flat(self.layout, self.arrays, self.quantization, dtype)
    return self._replace(arrays={"weights": flat}, original_dtype=None)

  def named(self, dtype: DTypeLike) -> "StackWeights":
    """With an array for each parameter. They must not be mapped. `dtype` is as in `unprepared`."""
    if self.form is Form.NAMED:
      return self
    weights = self.unprepared(dtype)
    return weights._replace(arrays=self.layout.named(weights.arrays["weights"]))

  def flat(self, dtype: DTypeLike) -> "StackWeights":
    """As one vector for each mapped example. `dtype` is as in `unprepared`."""
    if self.form is not Form.NAMED:
      return self.unprepared(dtype)
    blocks = [self.arrays[name] for name in self.stored_order()]
    mapped = jnp.broadcast_shapes(*(block.shape[: self.mapped_axes] for block in blocks))
    vectors = [jax.lax.collapse(block, self.mapped_axes) for block in blocks]
    vectors = [jnp.broadcast_to(vector, (*mapped, vector.shape[-1])) for vector in vectors]
    return self._replace(arrays={"weights": jnp.concatenate(vectors, -1)})

  # The rest are for the named form.

  def blocks(self, kind: str, index: int) -> list[jax.Array]:
    """The rows of one parameter, which `kind` and `index` pick as in `Layout.entries`."""
    return [self.arrays[name] for name in self._block_names(self.layout.name(kind, index))]

  def stored_order(self) -> list[str]:
    """The names of the arrays, in the order that they have in the flat weights."""
    return [block for name in self.layout.shapes for block in self._block_names(name)]

  def one_layer(self, layer: int) -> "StackWeights":
    """The weights of one layer, as those of a stack that has no other."""
    layout, first = self.layout.one_layer(layer), layer * self.layout.directions
    parameters = {
      layout.name(kind, index): self.blocks(kind, first + index)
      for kind, index, _ in layout.entries()
    }
    return StackWeights.from_blocks(layout, parameters, self.transposed)

  def _block_names(self, name: str) -> list[str]:
    if name in self.arrays:
      return [name]
    numbered = (f"{name}_{number}" for number in itertools.count())
    return list(itertools.takewhile(lambda block: block in self.arrays, numbered))
