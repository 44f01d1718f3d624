"""What back ends on the CPU plugin's kernels share."""

from collections.abc import Iterator

import jax.numpy as jnp

from jax_ext._src import checks, plugin
from jax_ext._src.fused.cost import Estimate
from jax_ext._src.fused.operation import (
  Arrays,
  Backend,
  NotInstalled,
  OnlyWhenNamed,
  ProblemT,
  Refusal,
  Request,
  Shapes,
)

KERNEL_TYPES = ("float32", "bfloat16", "float16", "float64")


def _has_known_work(request: Request) -> bool:
  sizes = (request.examples, *(size for x in request.operands.values() for size in x.shape))
  return not any(checks.is_symbolic(size) or size == 0 for size in sizes)


class CpuBackend(Backend[ProblemT]):
  """Its `targets` are those of the forward and the backward pass."""

  name = platform = "cpu"
  types: tuple[str, ...] = KERNEL_TYPES
  is_opaque = True

  def attributes(self, problem: ProblemT) -> dict[str, object]:
    """The problem's settings, as the targets take them."""
    return {}

  def estimate(self, request: Request[ProblemT]) -> Estimate | None:
    """For a request whose sizes are static and not 0. None if the kernel should always run."""
    return None

  def refusals(self, request: Request[ProblemT]) -> Iterator[Refusal]:
    for name, shape in request.operands.items():
      if jnp.issubdtype(shape.dtype, jnp.floating):
        yield from self.type_refusals(name, shape.dtype)
    estimate = self.estimate(request) if _has_known_work(request) else None
    if estimate and (reason := estimate.why_plain_is_better()):
      yield OnlyWhenNamed(reason)
    if missing := plugin.why_missing("cpu"):
      yield NotInstalled(missing)

  def forward(self, problem: ProblemT, operands: Arrays, results: Shapes) -> Arrays:
    return plugin.call(self.targets[0], operands, results, self.attributes(problem))

  def backward(self, problem: ProblemT, arrays: Arrays, results: Shapes) -> Arrays:
    return plugin.call(self.targets[1], arrays, results, self.attributes(problem))
