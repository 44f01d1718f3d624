"""`nn.linear` on prepared weights."""

import dataclasses
from types import ModuleType

import jax
import numpy as np

import jax_ext
from benchmarks.timing import Contender, jitted


@dataclasses.dataclass(frozen=True)
class Dense:
  rows: int
  input_size: int
  output_size: int
  storage: str = "float32"
  activations: str | None = None  # What they are rounded to.
  dtype: str = "float32"  # Of the inputs.

  @property
  def name(self) -> str:
    return f"{self.rows} × {self.input_size} × {self.output_size}"

  def inputs(self) -> list[np.ndarray]:
    """The rows, the matrix and the bias."""
    random = np.random.default_rng(0)
    shapes = (self.rows, self.input_size), (self.input_size, self.output_size), (self.output_size,)
    return [random.standard_normal(shape, np.float32).astype(self.dtype) for shape in shapes]

  def ours(self, package: ModuleType = jax_ext) -> Contender:
    x, matrix, bias = self.inputs()
    options = {"activations": self.activations} if self.activations else {}
    weights = package.nn.prepare_weights(matrix, self.storage, **options)
    return jitted(package.nn.linear, x, weights, bias)

  def flops(self) -> float:
    return 2.0 * self.rows * self.input_size * self.output_size

  def memory_traffic(self) -> float:
    return self.input_size * self.output_size * jax.dtypes.itemsize_bits(self.storage) / 8


NAMED = (
  Dense(1, 576, 49152),
  Dense(1, 4096, 4096),
  Dense(8, 4096, 4096),
  Dense(64, 576, 1536),
  Dense(1024, 1536, 576),
)
TINY = (Dense(3, 37, 20),)
