"""The implementation that `implementation=None` stands for."""

import contextlib
from typing import Any, Literal, get_args

import jax

from jax_ext._src import checks

Implementation = Literal[
  "xla", "cpu", "cuda", "cudnn", "cudnn_float32", "miopen", "pallas", "blockwise", "chunked"
]

_default = jax.make_user_context(None)


def default_implementation(name: Implementation | None) -> contextlib.AbstractContextManager[None]:
  """A context in which ``implementation=None`` means ``name``, for the operations that have it.

  The setting is part of :func:`jax.jit`'s cache key.

  Args:
    name: a back end, or None for the best one. With ``"xla"``, traces hold only JAX's primitives.

  Returns:
    A context manager.

  Examples:
    >>> x = jnp.ones((3, 1, 1))
    >>> with jax_ext.default_implementation("xla"):
    ...   "jax_ext" in str(jax.make_jaxpr(nn.dot_product_attention)(x, x, x))
    False
  """
  return _default(name if name is None else checks.choice("name", name, get_args(Implementation)))


def implementation(given: Any, offered: tuple[str, ...]) -> str | None:
  """Checks an `implementation` argument, and applies the default that is in force."""
  if given is None:
    return _default.value if _default.value in offered else None
  if not isinstance(given, str):
    raise TypeError(f"implementation: expected a name or None, got {given!r}")
  return checks.choice("implementation", given, offered)
