"""Has XLA launch a kernel on its own stream, with no plugin of ours."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

TARGET = "__gpu$xla.gpu.ptx"  # It takes PTX only, which the driver compiles for its GPU.
MOST_BLOCKS = 2**31 - 1  # Along the grid's first axis. The others take 65,535.


class Kernel(NamedTuple):
  name: str
  ptx: str
  threads: int
  shared_bytes: int


def launch(
  kernel: Kernel,
  grid: tuple[int, int],
  operands: Sequence[jax.Array],
  results: Sequence[jax.ShapeDtypeStruct],
) -> Sequence[jax.Array]:
  """The kernel's arguments are pointers to the operands and then to the results, all row-major."""
  sizes = {"grid_x": grid[0], "grid_y": grid[1], "grid_z": 1}
  sizes |= {"block_x": kernel.threads, "block_y": 1, "block_z": 1}
  sizes["shared_mem_bytes"] = kernel.shared_bytes
  return jax.ffi.ffi_call(TARGET, results)(
    *operands,
    name=kernel.name,
    kernel_type="ptx",
    kernel_data=kernel.ptx,
    **{name: np.int32(size) for name, size in sizes.items()},
  )
