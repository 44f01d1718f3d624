"""What the rewriter decides about a piece of code."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import jax

from jax_ext._src.jaxprs import Variable


class NearMiss(Exception):
  """The code stays as it is, for this reason."""


@dataclasses.dataclass(frozen=True)
class Rewrite:
  """Something that :func:`fuse` or :func:`prepare` found, in a :class:`Report`.

  Attributes:
    kind: ``"attention"`` or ``"loop"``; a ``"product"`` or ``"lookup"`` on prepared weights; or a
      ``"matrix"`` that :func:`prepare` considered.
    source: the file and line of its first product, of its scan, or of the use that decided.
    reason: why it was left as it is, or None if it was rewritten.

  Examples:
    >>> def attend(x):
    ...   return jax.nn.softmax(x @ x.T, axis=0) @ x
    >>> jax_ext.explain(jax_ext.fuse(attend), jnp.ones((256, 64))).rewrites[0].reason
    'the softmax is over another axis than the second product sums'
  """

  kind: Literal["attention", "loop", "product", "lookup", "matrix"]
  source: str
  reason: str | None

  def __str__(self) -> str:
    outcome = "rewritten" if self.reason is None else f"left as it is, because {self.reason}"
    return f"{self.source}: {self.kind} {outcome}"


class Replacement(NamedTuple):
  """Gives an equation's results from other operands."""

  operands: Sequence[Variable]
  run: Callable[..., Sequence[jax.Array | None]]  # None is for a result that nothing will read.
