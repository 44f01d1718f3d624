"""The one estimate of time by which a CPU kernel is weighed against plain JAX.

An operation counts the `Work` that a call takes in each way, and this module prices it. The prices
are rough figures for an AMD Zen 5. Only their ratios matter, and they never depend on the machine
at hand, so a program makes the same choice everywhere. The suites `cliffs` and `overhead` in
benchmarks/ show whether the choices are good.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

LANES = 16  # The float32 elements in a vector.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
  """Amounts of each kind of work. They can be added, and multiplied by a count."""

  handoffs: float = 0  # Loops and library calls, for which XLA wakes its threads.
  calls: float = 0  # Custom calls, with the checks of their buffers.
  tasks: float = 0  # Small fixed costs: one of XLA's fusions, or one task of a kernel.
  vectors: float = 0  # Passes over one vector, however few of its lanes are in use.
  bytes: float = 0  # Read or copied.
  multiply_adds: float = 0  # In matrix products.

  def __add__(self, other: "Work") -> "Work":
    return Work(**{kind: amount + vars(other)[kind] for kind, amount in vars(self).items()})

  def __rmul__(self, count: float) -> "Work":
    return Work(**{kind: count * amount for kind, amount in vars(self).items()})

  @property
  def nanoseconds(self) -> float:
    return sum(amount * vars(_PRICES)[kind] for kind, amount in vars(self).items())


# In nanoseconds.
_PRICES = Work(handoffs=5000, calls=700, tasks=100, vectors=1, bytes=0.03, multiply_adds=0.007)

_MOST_BYTES_ON_ONE_THREAD = 512


def library_calls(count: int, largest_bytes: float) -> Work:
  """XLA wakes no thread for these if all their arrays are tiny."""
  return Work(handoffs=count) if largest_bytes > _MOST_BYTES_ON_ONE_THREAD else Work(tasks=count)


class Estimate(NamedTuple):
  """A call's work on the kernel and in plain JAX. Work that is the same in both may be left out."""

  kernel: Mapping[str, Work]  # In parts. Each key ends the phrase "its largest cost is".
  plain: Work

  def why_plain_is_better(self, least_gain: float = 1) -> str | None:
    """None if the kernel is at least `least_gain` times as fast."""
    times = {part: work.nanoseconds for part, work in self.kernel.items()}
    if least_gain * sum(times.values()) <= self.plain.nanoseconds:
      return None
    largest = max(times, key=times.__getitem__)
    return f"it is not clearly faster than plain JAX here (its largest cost is {largest})"
