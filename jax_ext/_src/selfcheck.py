"""Holds each back end on this machine to the reference, and prints a table for a bug report."""

import dataclasses
import functools
import importlib.metadata
import itertools
import platform as host
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._src import plugin
from jax_ext._src.attention.api import dot_product_attention
from jax_ext._src.attention.operation import Attention
from jax_ext._src.operation import PLATFORMS, REFERENCE, Operation
from jax_ext._src.recurrent.layers import GRU, LSTM, Elman, Layers
from jax_ext._src.recurrent.operation import Recurrent
from jax_ext.version import __version__

_TYPES = ("float32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class _Case:
  name: str
  operation: type[Operation]
  function: Callable[..., jax.Array]  # Takes an implementation and then the arrays.
  arrays: list[np.ndarray]


def _cases() -> Iterator[_Case]:
  random = np.random.default_rng(0)
  heads = [random.standard_normal((2, 150, count, 64)) for count in (4, 2, 2)]
  bias = random.standard_normal((4, 1, 150))
  lengths = {"query_seq_lengths": [150, 90], "key_value_seq_lengths": [20, 0]}
  attention: dict[str, tuple[dict[str, Any], list[np.ndarray]]] = {
    "window, lengths": ({"is_causal": True, "local_window_size": 70, **lengths}, []),
    "bias, mask": ({"mask": random.random((2, 1, 150, 150)) < 0.5}, [bias]),
  }
  for name, (options, more) in attention.items():
    yield _Case(f"attention: {name}", Attention, functools.partial(_attend, options), heads + more)
  few = [heads[0][:, :1], *heads[1:]]
  yield _Case("attention: one query", Attention, functools.partial(_attend, {}), few)
  for layer in (LSTM(20, 40, 2, bidirectional=True), GRU(20, 40, 2), Elman(20, 40, reverse=True)):
    arrays = [random.standard_normal((3, 9, 20)), random.uniform(-0.15, 0.15, layer.num_params)]
    yield _Case(type(layer).__name__, Recurrent, functools.partial(_recur, layer), arrays)


def _attend(options: dict[str, Any], implementation: str, *arrays: jax.Array) -> jax.Array:
  return dot_product_attention(*arrays, implementation=implementation, **options)


def _recur(layer: Layers, implementation: str, x: jax.Array, weights: jax.Array) -> jax.Array:
  named = dataclasses.replace(layer, implementation=implementation)
  return named(weights, x, lengths=np.array([9, 0, 4]))[0]


def _results(case: _Case, implementation: str, arrays: list[np.ndarray], device: Any) -> list[Any]:
  """The output in inference and in training, and the gradients."""

  @jax.jit
  def compute(*arrays: jax.Array) -> list[jax.Array]:
    function = functools.partial(case.function, implementation)
    output, pullback = jax.vjp(function, *arrays)
    signs = jnp.arange(output.size).reshape(output.shape) % 3 - 1
    return [function(*arrays), output, *pullback(signs.astype(output.dtype))]

  with jax.default_matmul_precision("highest"):
    return [np.asarray(each, np.float64) for each in compute(*jax.device_put(arrays, device))]


def _verdict(case: _Case, implementation: str, dtype: str, device: Any) -> tuple[str, str]:
  """The worst error relative to an array's size, and what to make of it."""
  arrays = [array.astype(jnp.dtype(dtype)) for array in case.arrays]
  try:
    actual = _results(case, implementation, arrays, device)
  except Exception as error:
    return "", "FAILED: " + " ".join(str(error).split())[:400]
  expected = _results(case, REFERENCE, [array.astype(np.float32) for array in arrays], device)
  pairs = zip(actual, expected, strict=True)
  worst = np.max([np.abs(got - wanted).max() / np.abs(wanted).max() for got, wanted in pairs])
  bound = 1e-5 if dtype == "float32" else 4 * float(jnp.finfo(dtype).eps)
  return f"{worst:.1e}", "ok" if worst <= bound else f"FAILED: above {bound:.1e}"


def _devices() -> dict[str, list[Any]]:
  found = {}
  for platform in PLATFORMS:
    try:
      found[platform] = jax.local_devices(backend=platform)
    except RuntimeError:
      continue
  return found


def _describe(devices: dict[str, list[Any]]) -> Iterator[str]:
  versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "numpy"))
  yield f"jax_ext {__version__}, {', '.join(versions)}"
  yield f"Python {host.python_version()} on {host.platform()}"
  for platform, own in devices.items():
    line = f"{platform}: {len(own)} × {own[0].device_kind}"
    if platform == "tpu":
      yield line
    elif missing := plugin.why_missing(platform):
      yield f"{line}; {missing}"
    elif platform == "cpu":
      yield f"{line}; instruction set {plugin.modules[platform].instruction_set()}"
    else:
      yield f"{line}; the vendor's library is {plugin.modules[platform].library_version()}"


def run(required: str | None) -> int:
  """Returns the exit status."""
  devices = _devices()
  print(*(f"- {line}" for line in _describe(devices)), sep="\n")
  if required and required not in devices:
    print(f"\nFAILED: JAX found no {required} device.")
    return 1
  print("\n| platform | case | back end | type | error | result |\n|---|---|---|---|--:|---|")
  failures = 0
  for (platform, (device, *_)), case in itertools.product(devices.items(), _cases()):
    for backend in filter(lambda each: each.runs_on(platform), case.operation.backends):
      # Plain JAX computes 16-bit types in float32, so one type says enough about it.
      for dtype in [each for each in backend.types or _TYPES[:1] if each in _TYPES]:
        verdict = _verdict(case, backend.name, dtype, device)
        failures += verdict[1] != "ok"
        print(
          "|", " | ".join((platform, case.name, backend.name, dtype, *verdict)), "|", flush=True
        )
  print(f"\n{failures} FAILED." if failures else "\nAll passed.")
  return int(failures > 0)
