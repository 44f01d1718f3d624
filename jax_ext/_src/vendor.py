"""What back ends on vendors' kernels share, and which of them `implementation=None` may pick."""

import abc
from typing import Any

import jax.numpy as jnp

from jax_ext._src.operation import Arrays, Backend, Shapes

# A kernel becomes a default only once the contract tests have passed on it on real hardware.
# docs/devices.md says what has been run.
PASSED_ON_HARDWARE = {
  ("attention", "cudnn"): True,
  ("attention", "pallas"): False,
  ("recurrent", "cudnn"): True,
  ("recurrent", "miopen"): False,
}


class VendorBackend(Backend):
  is_opaque = True
  is_portable = False
  platform: str

  @abc.abstractmethod
  def compute(self, operation: Any, operands: Arrays, results: Shapes) -> Arrays:
    """The outputs and, in training, those of the saved arrays that it reads."""

  def why_not(self, operation: Any, operands: Shapes, platform: str | None) -> str | None:
    reason = super().why_not(operation, operands, platform)
    if reason or operation.implementation:
      return reason
    if not PASSED_ON_HARDWARE[operation.kind, self.name]:
      return "it has not yet passed on real hardware, and so runs only when named"
    reason = self.why_not_by_default(operation, operands)
    return reason and f"{reason}, so it runs only when named"

  def why_not_by_default(self, operation: Any, operands: Shapes) -> str | None:
    """Why a call that it can serve is better off in plain JAX."""
    return None

  def why_not_this_pass(self, operation: Any, shapes: Shapes) -> str | None:
    return "an array is empty" if any(0 in each.shape for each in shapes.values()) else None

  def forward(self, operation: Any, operands: Arrays, results: Shapes) -> Arrays:
    computed = self.compute(operation, operands, results)
    return {
      name: computed[name].astype(shape.dtype) if name in computed else jnp.zeros_like(shape)
      for name, shape in results.items()
    }
