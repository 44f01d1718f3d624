"""What back ends on vendors' kernels share."""

from collections.abc import Iterator

from jax_ext._src.fused.operation import Backend, NoWork, OnlyWhenNamed, Refusal, Request


class VendorBackend(Backend):
  is_opaque = True
  platform: str
  # Set once the contract tests have passed on real hardware. docs/devices.md says what has run.
  passed_on_hardware = False

  def refusals(self, request: Request) -> Iterator[Refusal]:
    if not self.passed_on_hardware:
      yield OnlyWhenNamed("it has not yet passed on real hardware")
    if request.problem.target.exported:
      yield OnlyWhenNamed("an exported program may run on a machine that lacks it")
    if 0 in request.mapped or any(0 in each.shape for each in request.operands.values()):
      yield NoWork("an array is empty")
