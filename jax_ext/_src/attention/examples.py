"""Small calls that reach each kind of attention kernel."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jax_ext._src.attention.api import dot_product_attention
from jax_ext._src.fused.operation import Example


def _attend(options: dict[str, Any], implementation: Any, *arrays: jax.Array) -> jax.Array:
  return dot_product_attention(*arrays, implementation=implementation, **options)


def examples() -> Iterator[Example]:
  random = np.random.default_rng(0)
  query, *cache = (random.standard_normal((2, 150, count, 64)) for count in (4, 2, 2))
  bias, mask = random.standard_normal((4, 1, 150)), random.random((2, 1, 150, 150)) < 0.5
  lengths = {"query_seq_lengths": [150, 90], "key_value_seq_lengths": [20, 0]}
  window = {"is_causal": True, "local_window_size": 70, **lengths}
  yield Example("window, lengths", functools.partial(_attend, window), [query, *cache], 3)
  yield Example("bias, mask", functools.partial(_attend, {"mask": mask}), [query, *cache, bias], 3)
  yield Example("one query", functools.partial(_attend, {}), [query[:, :1], *cache], 3)
