"""A checkpoint as people have it: finds one network's keys among others, and reads their arrays."""

import os
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

Source = Mapping[str, Any] | str | os.PathLike[str]
Prefix = str | Sequence[str] | None
Network = list[re.Match[str]]  # Its keys, taken apart.

STACKED = "layer_{}/"  # How formats with no stacks of their own name the layers of ours.
_MOST_KEYS_SHOWN = 12


def _load(path: pathlib.Path) -> Mapping[str, Any]:
  if path.suffix == ".npz":
    with np.load(path) as archive:
      return dict(archive)
  if path.suffix != ".safetensors":
    raise ValueError(f"source: expected a mapping, or a .npz or .safetensors file, got '{path}'")
  try:
    import safetensors.numpy
  except ImportError as error:
    raise ImportError(f"Reading '{path}' needs `pip install safetensors`.") from error
  return safetensors.numpy.load_file(path)


def _flattened(mapping: Mapping[Any, Any], path: str = "") -> Iterator[tuple[str, Any]]:
  for key, value in mapping.items():
    if isinstance(value, Mapping):
      yield from _flattened(value, f"{path}{key}.")
    else:
      yield f"{path}{key}", value


def _on_host(value: Any) -> np.ndarray:
  if hasattr(value, "detach"):  # PyTorch's, which NumPy cannot read in bfloat16.
    value = value.detach().cpu()
    if str(value.dtype).endswith("bfloat16"):
      return np.asarray(value.float()).astype(jnp.bfloat16)
  array = np.asarray(value)
  return array.view(jnp.bfloat16) if array.dtype == "V2" else array  # As .npz files store it.


def _path(name: str) -> str:
  """The name with a slash round each of its parts, whatever separated them."""
  return "/".join(["", *filter(None, re.split(r"[./]", name)), ""])


def _stack_of(path: str) -> str:
  return re.sub(f"/{STACKED.format('[0-9]+')}$", "/*", path)


def _listed(keys: Iterable[str]) -> str:
  names = [repr(key) for key in sorted(keys)]
  more = len(names) - _MOST_KEYS_SHOWN
  return ", ".join(names[:_MOST_KEYS_SHOWN]) + f" and {more} more" * (more > 0) or "no keys"


class Checkpoint:
  def __init__(self, source: Source) -> None:
    if isinstance(source, (str, os.PathLike)):
      source = _load(pathlib.Path(source))
    if not isinstance(source, Mapping):
      raise TypeError(f"source: expected a mapping or a path, got {type(source).__name__}")
    self._values = dict(_flattened(source))

  def __contains__(self, key: str) -> bool:
    return key in self._values

  def networks(self, pattern: str, mark: str, prefix: Prefix) -> list[Network]:
    """The one that `prefix` picks, or several to stack.

    `pattern` has the groups `network` and `name`. Other layers may use some of those names, so a
    network is one with a name that matches `mark`, or its neighbour in one of our stacks.
    """
    layers: dict[str, Network] = {}
    for match in filter(None, map(re.compile(pattern).fullmatch, self._values)):
      layers.setdefault(_path(match["network"]), []).append(match)
    marked = {
      _stack_of(path)
      for path, keys in layers.items()
      if any(re.fullmatch(mark, key["name"]) for key in keys)
    }
    if not (found := {path: keys for path, keys in layers.items() if _stack_of(path) in marked}):
      raise ValueError(f"source: expected keys that match {mark!r}, got {_listed(self._values)}")
    if prefix is None or isinstance(prefix, str):
      return _pick(found, prefix)
    if not prefix or not all(isinstance(each, str) for each in prefix):
      raise TypeError(f"prefix: expected a string, a list of them or None, got {prefix!r}")
    return [network for each in prefix for network in _pick(found, each)]

  def shape(self, key: str, rank: int) -> tuple[int, ...]:
    shape = self._array(key).shape
    if len(shape) != rank:
      raise ValueError(f"{key!r}: expected an array of rank {rank}, got shape {shape}")
    return shape

  def take(self, key: str, shape: tuple[int, ...], *sized_by: str) -> np.ndarray:
    array = self._array(key)
    if array.shape != shape:
      raise ValueError(
        f"{key!r}: expected shape {shape}, to suit {_listed(sized_by)}, got {array.shape}"
      )
    return array

  def rank(self, key: str) -> int:
    return self._array(key).ndim

  def _array(self, key: str) -> np.ndarray:
    if key not in self._values:
      start = re.sub(r"[^./]*$", "", key)
      others = [each for each in self._values if each.startswith(start)] or self._values
      raise ValueError(f"source: expected the key {key!r}, got {_listed(others)}")
    array = _on_host(self._values[key])
    if not jnp.issubdtype(array.dtype, jnp.floating):
      raise ValueError(f"{key!r}: expected floating-point numbers, got {array.dtype}")
    return array


def _pick(found: dict[str, Network], prefix: str | None) -> list[Network]:
  wanted = _path(prefix or "")
  if prefix is not None and wanted in found:
    return [found[wanted]]
  paths = [path for path in found if wanted in path]
  if len(paths) == 1:
    return [found[paths[0]]]
  if paths:
    parent = min(paths).removesuffix(STACKED.format(0))
    stack = [parent + STACKED.format(layer) for layer in range(len(paths))]
    if set(stack) == set(paths):
      return [found[path] for path in stack]
  keys = _listed(max(match.string for match in found[path]) for path in paths or found)
  raise ValueError(
    f"prefix: expected one that picks one recurrent network, got {prefix!r}, which fits "
    f"{len(paths)}. There is a network at each of {keys}"
  )
