"""Puts our attention and LSTM in the place of JAX's, for code that its users cannot edit."""

import functools
import importlib
import inspect
import threading
from collections.abc import Callable
from typing import Any

import jax

from jax_ext._src.attention.api import dot_product_attention
from jax_ext._src.recurrent.api import lstm

Function = Callable[..., Any]

_lock = threading.Lock()
_patches: set["Patch"] = set()
_originals: dict[tuple[Any, str], Function] = {}
# Part of `jit`'s cache key, so that a function traced on one side is traced again on the other.
_in_force: Any = jax.make_user_context(False)


def _attention(original: Function, *arguments: Any, **options: Any) -> Any:
  if options.get("implementation") == "cudnn":  # It is fused already.
    return original(*arguments, **options)
  if options.get("implementation") == "xla":  # Callers such as Keras mean "one that always works".
    del options["implementation"]
  return dot_product_attention(*arguments, **options)


def _lstm(original: Function, *arguments: Any, **options: Any) -> Any:
  given = inspect.signature(lstm).bind(*arguments, **options).arguments
  lacks_a_key = given["dropout"] != 0 and given.get("dropout_key") is None
  return (original if lacks_a_key else lstm)(*arguments, **options)


_ROUTES = {("jax.nn", "dot_product_attention"): _attention, ("jax.experimental.rnn", "lstm"): _lstm}


def _routed(original: Function, route: Function) -> Function:
  @functools.wraps(original, updated=())
  def call(*arguments: Any, **options: Any) -> Any:
    # A module that imported this by name still holds it after the patch has ended.
    return (functools.partial(route, original) if _patches else original)(*arguments, **options)

  return call


class Patch:
  """In force from when it is made until `undo`, or the end of its `with` block."""

  def __init__(self) -> None:
    with _lock:
      if not _patches:
        for (name, attribute), route in _ROUTES.items():
          module = importlib.import_module(name)
          _originals[module, attribute] = getattr(module, attribute)
          setattr(module, attribute, _routed(_originals[module, attribute], route))
        _in_force.set_global(True)
      _patches.add(self)

  def undo(self) -> None:
    """JAX's functions return when every patch has been undone."""
    with _lock:
      _patches.discard(self)
      while _originals and not _patches:
        (module, attribute), original = _originals.popitem()
        setattr(module, attribute, original)
      _in_force.set_global(bool(_patches))

  def __enter__(self) -> "Patch":
    return self

  def __exit__(self, *_: object) -> None:
    self.undo()


def patch() -> Patch:
  """Routes `jax.nn.dot_product_attention` and `jax.experimental.rnn.lstm` to ours, in all threads.

  It lasts until the result's `undo()`, or to the end of a `with` block. `implementation="xla"` then
  means our default. Calls with `implementation="cudnn"`, and LSTM calls with dropout but no key,
  stay with JAX. So do modules that imported those functions by name before the patch.

  >>> x = jnp.ones((3, 1, 1))
  >>> with jax_ext.patch():
  ...   "jax_ext" in str(jax.make_jaxpr(jax.nn.dot_product_attention)(x, x, x))
  True
  """
  return Patch()
