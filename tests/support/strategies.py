"""Hypothesis strategies for the CPU kernels' problems.

A family is a function from a seed to a case. Its cases share their shapes and static options, and
so one compiled program; their values, lengths, masks, offsets and segments differ.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

from tests.support import attention_cases, recurrent_cases

TYPES = st.sampled_from([np.float32, np.float64, jnp.bfloat16, np.float16])
SEEDS = st.integers(0, 2**31)


def near(*edges):
  """Sizes at and next to the edges of vectors, panels and tiles."""
  return st.sampled_from(sorted({1, *(edge + step for edge in edges for step in (-1, 0, 1))}))


@dataclasses.dataclass(frozen=True)
class AttentionFamily:
  sizes: tuple  # As `attention_cases.sized` takes them.
  dtype: type
  static: dict
  traced: frozenset
  pair_axes: tuple  # Which axes a bias and a mask do not broadcast along.

  def __call__(self, seed):
    random, (batch, queries, keys, heads) = np.random.default_rng(seed), self.sizes[:4]
    wide = np.float64 if self.dtype == np.float64 else np.float32
    pairs = np.where(self.pair_axes, (batch, heads, queries, keys), 1)

    def integers(low, high, *shape):
      return random.integers(low, high, (batch, *shape), np.int32, endpoint=True)

    def segments(length, run):
      return (np.arange(length, dtype=np.int32) + integers(0, 90, 1)) // run % 3

    run = int(random.choice([1, 40, 100]))
    groups = {
      "bias": {"bias": random.standard_normal(pairs).astype(self.dtype)},
      "mask": {"mask": random.random(pairs) < random.choice([0.02, 0.5, 0.99])},
      "query lengths": {"query_seq_lengths": integers(-1, queries + 1)},
      "key lengths": {"key_value_seq_lengths": integers(-1, keys + 1)},
      "starts": {"key_value_starts": integers(-1, keys // 2)},
      "offset": {"query_offset": integers(-3, keys + 2)},
      "segments": {
        "query_segment_ids": segments(queries, run),
        "key_value_segment_ids": segments(keys, run),
      },
      "slopes": {"alibi_slopes": random.uniform(-0.01, 0.05, heads).astype(wide)},
      "sinks": {"sinks": random.normal(2, 2, heads).astype(wide)},
    }
    options = {name: x for group in sorted(self.traced) for name, x in groups[group].items()}
    if "dropout_rate" in self.static:
      options["dropout_key"] = jax.random.key(keys)
    return attention_cases.sized(*self.sizes, dtype=self.dtype, seed=seed, **self.static, **options)


@st.composite
def attention(draw, types=TYPES, always=(), never=()):
  key_heads, widths = draw(st.sampled_from([1, 2, 3])), near(4, 8, 16, 32, 64)
  queries = draw(st.integers(1, 4) | near(8, 16, 32, 64, 128))
  dtype, width = draw(types), draw(widths)
  # The oracle for float64 works in a type that BLAS lacks, and is slow.
  keys = draw(near(8, 16, 64, 128) if dtype == np.float64 else near(8, 16, 64, 128, 256, 512))
  heads = key_heads * draw(st.sampled_from([1, 2, 3, 4]))
  sizes = (
    draw(st.integers(1, 3)),
    queries,
    keys,
    heads,
    key_heads,
    width,
    draw(st.just(width) | widths),
  )
  windows = st.sampled_from([0, 1, 15, 63, 64, 100])
  static = {
    "is_causal": st.just(True),
    "local_window_size": st.tuples(windows, windows),
    "scale": st.sampled_from([0.0, -0.3, 0.05, 1.5 / width**0.5]),
    "logits_soft_cap": st.sampled_from([0.5, 30.0]),
    "dropout_rate": st.sampled_from([0.1, 0.7]),
  }
  traced = (
    "bias",
    "mask",
    "query lengths",
    "key lengths",
    "starts",
    "offset",
    "segments",
    "slopes",
    "sinks",
  )
  chosen = draw(st.frozensets(st.sampled_from([x for x in (*static, *traced) if x not in never])))
  chosen |= set(always)
  return AttentionFamily(
    sizes,
    dtype,
    {name: draw(values) for name, values in static.items() if name in chosen},
    chosen - static.keys(),
    draw(st.tuples(*[st.booleans()] * 4)),
  )


@dataclasses.dataclass(frozen=True)
class RecurrentFamily:
  layer: object
  batch: int
  steps: int
  dtype: type
  given: frozenset

  def __call__(self, seed):
    random, batch, steps = np.random.default_rng(seed), self.batch, self.steps
    options = {
      "lengths": random.integers(-1, steps + 2, batch, np.int32),
      "resets": random.random((batch, steps)) < 0.3,
    }
    options = {name: x for name, x in options.items() if name in self.given}
    return recurrent_cases.sized(
      self.layer,
      batch,
      steps,
      dtype=self.dtype,
      seed=seed,
      states="states" in self.given,
      **options,
    )


@st.composite
def recurrent(draw, types=TYPES, always=(), one_way=False):
  kind, units = draw(st.sampled_from(sorted(recurrent_cases.KINDS))), near(4, 8, 16, 32, 64)
  layer = recurrent_cases.KINDS[kind](
    draw(near(8, 16, 40)),
    draw(units),
    draw(st.integers(1, 3)),
    bidirectional=not one_way and draw(st.booleans()),
    reverse=not one_way and draw(st.booleans()),
    bias=draw(st.booleans()),
    **({"proj_size": draw(units)} if kind == "lstm_projected" else {}),
  )
  given = draw(st.frozensets(st.sampled_from(["lengths", "resets", "states"]))) | set(always)
  return RecurrentFamily(layer, draw(near(3, 6, 12, 24)), draw(near(3, 12)), draw(types), given)
