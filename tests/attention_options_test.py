"""What attention has beyond JAX's: caches, pages, segments, sinks, dropout and merging."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
from absl.testing import absltest, parameterized

from jax_ext import nn
from tests.support import harness
from tests.support.attention_cases import sized

IMPLEMENTATIONS = ("xla", "blockwise", *harness.BEST)
each_implementation = harness.for_each(*IMPLEMENTATIONS)


def attention(implementation, **options):
  return functools.partial(nn.dot_product_attention, implementation=implementation, **options)


def everything(batch, queries, keys, heads):
  """Every option at once."""
  random = np.random.default_rng(0)
  documents = np.broadcast_to(np.arange(keys, dtype=np.int32) // 450, (batch, keys))
  return {
    "bias": random.standard_normal((heads, 1, keys), np.float32),
    "mask": random.random((queries, keys)) < 0.9,
    "is_causal": True,
    "local_window_size": (400, 0),
    "query_offset": np.full(batch, keys - queries, np.int32),
    "query_seq_lengths": np.full(batch, queries - 1, np.int32),
    "key_value_starts": np.full(batch, 5, np.int32),
    "query_segment_ids": documents[:, -queries:],
    "key_value_segment_ids": documents,
    "logits_soft_cap": 2.0,
    "alibi_slopes": np.linspace(0.001, 0.02, heads, dtype=np.float32),
    "relative_bias": random.standard_normal((heads, 181), np.float32),
    "sinks": np.linspace(-1, 3, heads, dtype=np.float32),
    "dropout_rate": 0.2,
    "dropout_key": jax.random.key(0),
  }


class RelativeBiasTest(harness.TestCase):
  @harness.product(
    [
      {"sizes": (2, 150, 140, 2, 2, 8), "radius": 20},
      {"sizes": (2, 70, 200, 6, 2, 8), "radius": 300},
      {"sizes": (2, 1, 700, 8, 2, 16), "radius": 5},
      {"sizes": (2, 20, 20, 20, 1, 4), "radius": 0},
      {"sizes": (2, 600, 600, 1, 1, 4), "radius": 128},
    ],
    implementation=IMPLEMENTATIONS,
  )
  def test_values_and_gradients(self, sizes, radius, implementation):
    table = np.random.default_rng(0).standard_normal((sizes[3], 2 * radius + 1), np.float32)
    case = sized(*sizes, relative_bias=table, query_offset=np.int32([0, 37]), scale=1.3)
    run, expected = case.compile(implementation), case.expected()
    for variant in harness.variants(implementation):
      self.assert_close(run(), expected, label=variant)

  @parameterized.parameters(*IMPLEMENTATIONS)
  def test_minus_infinity_hides_a_key(self, implementation):
    query, key, value = np.random.default_rng(0).standard_normal((3, 1, 40, 1, 8), np.float32)
    expected = nn.dot_product_attention(query, key, value, is_causal=True)[:, :-1]
    key[:, -1] = value[:, -1] = np.nan
    found = nn.dot_product_attention(
      query, key, value, relative_bias=[[0, 0, -np.inf]], implementation=implementation
    )
    self.assert_close(found[:, :-1], expected)


class TogetherTest(harness.TestCase):
  @harness.product(queries=(2, 701), implementation=IMPLEMENTATIONS)
  def test_every_option_at_once_with_garbage_in_the_padding(self, queries, implementation):
    case = sized(1, queries, 1100, 4, 2, 8, **everything(1, queries, 1100, 4))
    expected = case.expected()
    case.arrays["key"][:, :5] = case.arrays["value"][:, :5] = np.nan
    case.arrays["query"][:, -1] = case.cotangents[0][:, -1] = np.nan
    run = case.compile(implementation)
    for variant in harness.variants(implementation):
      self.assert_close(run(), expected, label=variant)

  @parameterized.parameters(*IMPLEMENTATIONS[1:], None)
  def test_memory_is_linear(self, implementation):
    length = 8192
    options = everything(1, 1, length, 2) | {"mask": None, "query_seq_lengths": None}
    options["query_segment_ids"] = options["key_value_segment_ids"]
    attend = attention(implementation, **options)
    x = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)
    for function in (
      jax.grad(lambda *x: attend(*x).sum(), (0, 1, 2)),
      lambda *x: jax.jvp(attend, x, x),
    ):
      used = jax.jit(function).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes
      self.assertLess(used, length**2 // 2)

  def test_without_a_kernel_the_default_is_blockwise_when_large(self):
    for length, loops in ((128, False), (8192, False), (65536, True)):
      x = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)
      lowered = jax.jit(nn.dot_product_attention).trace(x, x, x).lower(lowering_platforms=("rocm",))
      self.assertEqual("stablehlo.while" in lowered.as_text(), loops)

  @parameterized.parameters(*IMPLEMENTATIONS)
  def test_many_batch_axes(self, implementation):
    lengths = np.int32([9, 3, 0, 5, 7, 8])
    bias = np.random.default_rng(0).standard_normal((2, 1, 4, 1, 9), np.float32)
    case = sized(6, 5, 9, 4, 2, 8, key_value_seq_lengths=lengths, bias=np.repeat(bias[:, 0], 3, 0))
    arrays = {name: x.reshape(2, 3, *x.shape[1:]) for name, x in case.arrays.items()} | {
      "bias": bias
    }
    expected = case.expected()["inference"][0]
    self.assert_close(attention(implementation)(**arrays), expected.reshape(2, 3, 5, 4, 8))

  @each_implementation
  def test_segment_ids_of_any_size(self, implementation):
    x = jnp.arange(3.0).reshape(3, 1, 1)

    def means(ids):
      return attention(implementation)(
        x * 0, x, x, query_segment_ids=ids, key_value_segment_ids=ids
      )

    wide = np.int64([7, 7, 7 + 2**32])
    for ids in (wide, np.uint64([2**63, 2**63, 0]), jnp.uint32([2**32 - 1] * 2 + [1]), [-5, -5, 5]):
      self.assert_close(means(ids).ravel(), [0.5, 0.5, 2])
    with jax.enable_x64():
      self.assert_close(jax.jit(means)(wide).ravel(), [0.5, 0.5, 2])


class CacheTest(harness.TestCase):
  @harness.product(cache_type=("float32", "bfloat16", "float16"), implementation=IMPLEMENTATIONS)
  def test_steps_on_a_cache_of_garbage_equal_one_causal_call(self, cache_type, implementation):
    case = sized(2, 600, 600, 4, 2, 16, is_causal=True, key_value_starts=[0, 3])
    query, key, value = (x.astype(jnp.dtype(cache_type)) for x in case.arrays.values())
    case.arrays.update(query=np.float32(query), key=key, value=value)
    expected = case.expected()["inference"][0]
    step = jax.jit(attention(implementation, **case.options))
    for _ in harness.variants(implementation):
      for at in (0, 17, 530, 599):
        cache = np.full((2, 2, 1200, 2, 16), np.nan, key.dtype)
        cache[:, :, : at + 1] = key[:, : at + 1], value[:, : at + 1]
        output = step(case.arrays["query"][:, at, None], *cache, query_offset=at)
        self.assertEqual(output.dtype, np.float32)
        self.assert_close(output[:, 0], expected[:, at])
    self.assertEqual(step._cache_size(), 1)

  @parameterized.parameters(*IMPLEMENTATIONS[1:])
  def test_a_16_bit_cache_is_not_converted_whole(self, implementation):
    cache = jax.ShapeDtypeStruct((1, 2**16, 2, 64), jnp.float16)
    compiled = (
      jax.jit(attention(implementation)).lower(jnp.zeros((1, 1, 4, 64)), cache, cache).compile()
    )
    self.assertLess(compiled.memory_analysis().temp_size_in_bytes, cache.size)

  @harness.product(
    (
      {"page_size": 16, "queries": 1, "dtype": "float32"},
      {"page_size": 5, "queries": 2, "dtype": "bfloat16"},
      {"page_size": 1, "queries": 1, "dtype": "float32"},
      {"page_size": 40, "queries": 70, "dtype": "float32"},
    ),
    implementation=IMPLEMENTATIONS,
  )
  def test_pages(self, page_size, queries, dtype, implementation):
    keys, lengths = 640, np.int32([640, 75, 0])
    count = keys // page_size
    table = np.random.default_rng(0).permutation(3 * count).reshape(3, count).astype(np.int32)
    mask = np.ones((3, 1, 1, count), bool)
    mask[0, ..., [1, 3, 4]] = False
    options = {"is_causal": True, "logits_soft_cap": 5.0, "sinks": np.ones(4, np.float32)}
    case = sized(
      *(3, queries, keys, 4, 2, 16),
      **options,
      dtype=jnp.dtype(dtype),
      mask=np.repeat(mask, page_size, -1),
      key_value_seq_lengths=lengths,
      query_offset=lengths - queries,
    )
    expected, pools = case.expected()["inference"], []
    for name in ("key", "value"):
      case.arrays[name][np.arange(keys) >= lengths[:, None]] = np.nan
      pools.append(case.arrays[name].reshape(-1, page_size, 2, 16)[np.argsort(table.ravel())])
    table[0, [1, 3, 4]], table[2] = (-1, 3 * count, 2**31 - 1), -(2**31)
    paged = functools.partial(
      nn.paged_attention, **options, return_residual=True, implementation=implementation
    )
    for variant in harness.variants(implementation):
      self.assert_close(
        paged(case.arrays["query"], *pools, table, lengths), expected, label=variant
      )

  def test_pages_have_no_gradient(self):
    x = jnp.ones((1, 1, 1, 1))
    with self.assertRaisesRegex(NotImplementedError, "paged_attention has no derivative"):
      jax.grad(lambda query: nn.paged_attention(query, x, x, [[0]], [1]).sum())(x)


class MergeTest(harness.TestCase):
  @parameterized.parameters(*harness.BEST, "xla")
  def test_split_keys_merge_to_the_whole(self, implementation):
    case = sized(
      2, 30, 30, 2, 2, 8, is_causal=True, query_seq_lengths=[30, 25], sinks=np.float32([1, -np.inf])
    )

    def merged(arrays):
      attend = attention(implementation, **case.options, return_residual=True)
      return nn.merge_attention(
        [
          attend(
            arrays["query"],
            *(arrays[name][:, first:end] for name in ("key", "value")),
            query_offset=-first,
            sinks=arrays["sinks"] if first == 0 else None,
          )
          for first, end in ((0, 7), (7, 7), (7, 30))
        ]
      )

    outputs, pullback = jax.vjp(merged, case.arrays)
    expected = case.expected()
    self.assert_close(
      (outputs, *pullback(case.cotangents)), (expected["inference"], expected["gradients"])
    )

  def test_equal_parts_with_huge_logits_merge_to_their_mean(self):
    parts = [(jnp.float32([value]), jnp.float32(1e9)) for value in (1, 5)]
    self.assert_close(nn.merge_attention(*parts), (np.float32([3]), np.float32(1e9)))


class DropoutTest(harness.TestCase):
  def kept(self, seed=0, rate=0.5, **options):
    case = sized(
      2, 256, 256, 2, 1, 1, dropout_rate=rate, dropout_key=jax.random.key(seed), **options
    )
    return case.dropout_factors > 0

  def test_the_draws_look_independent(self):
    self.assertAlmostEqual(self.kept(rate=0.1).mean(), 0.9, delta=0.003)
    signs = 2.0 * self.kept() - 1
    neighbours = [
      np.roll(signs, shift, axis)
      for axis in range(4)
      for shift in (1, 3, 17, 64)
      if axis > 1 or shift == 1
    ]
    for other in (
      *neighbours,
      signs.mT * (1 - np.eye(256)),
      np.roll(signs, (1, 1), (2, 3)),
      2.0 * self.kept(1) - 1,
    ):
      self.assertLess(abs((signs * other).mean()), 5 / signs.size**0.5)
    for rows in (signs[0, 0], signs[0, 0].T):
      products = (rows @ rows.T)[np.triu_indices(256, 1)] / 16
      self.assertAlmostEqual(products.std(), 1, delta=0.02)
      self.assertLess(abs(scipy.stats.kurtosis(products)), 0.15)

  def test_the_draws_follow_positions(self):
    np.testing.assert_array_equal(self.kept(query_offset=100)[:, :, :156], self.kept()[:, :, 100:])

  @harness.product(implementation=harness.BEST)
  def test_threads_change_no_bit(self, implementation):
    run = sized(1, 701, 1100, 4, 2, 8, **everything(1, 701, 1100, 4)).compile(implementation)
    first = run()
    for threads in (1, 5):
      with harness.thread_count(threads):
        self.assert_same_bits(run(), first)


if __name__ == "__main__":
  absltest.main()
