"""The implementation that `implementation=None` stands for."""

import contextlib
from typing import Any

import jax

from jax_ext._src import checks

_names: dict[str, None] = {}  # In order, of every operation.
_default = jax.make_user_context(None)


def default_implementation(name: str | None) -> contextlib.AbstractContextManager[Any]:
  """A context in which `implementation=None` means `name`, for the operations that have it.

  With `"xla"`, traces hold only JAX's own primitives. The setting is part of `jit`'s cache key.

  >>> x = jnp.ones((3, 1, 1))
  >>> with jax_ext.default_implementation("xla"):
  ...   "jax_ext" in str(jax.make_jaxpr(nn.dot_product_attention)(x, x, x))
  False
  """
  return _default(name if name is None else checks.choice("name", name, tuple(_names)))


def register(names: tuple[str, ...]) -> None:
  _names.update(dict.fromkeys(names))


def implementation(given: Any, offered: tuple[str, ...]) -> str | None:
  if given is None:
    return _default.value if _default.value in offered else None
  if not isinstance(given, str):
    raise TypeError(f"implementation: expected a name or None, got {given!r}")
  return checks.choice("implementation", given, offered)
