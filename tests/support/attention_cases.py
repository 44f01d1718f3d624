"""Attention problems for tests, with their answers from float64 NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import nn

DIFFERENTIABLE = ("query", "key", "value", "bias", "alibi_slopes", "sinks", "relative_bias")
# Sizes round the edges of vectors, panels and tiles.
LENGTHS = (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 70, 127, 130, 197)
WIDTHS = (1, 3, 8, 16, 17, 32, 40, 64, 80)
_OF_SMALL_HEADS = "query_offset", "key_value_starts"  # The extras that their kernel takes.


def sum_to(array, shape):
  shape = (1,) * (array.ndim - len(shape)) + shape
  return array.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


@dataclasses.dataclass
class Case:
  arrays: dict  # Passed as traced arguments.
  options: dict  # Passed as they are.
  residual: bool = True  # Whether the log-sum-exp is an output.

  @functools.cached_property
  def cotangents(self):
    query, random = self.arrays["query"], np.random.default_rng(7)
    rows = query.shape[:-1]
    output = random.standard_normal((*rows, self.arrays["value"].shape[-1])).astype(query.dtype)
    wide = np.float64 if query.dtype == np.float64 else np.float32
    return output, random.standard_normal(rows).astype(wide) * self.residual

  def visible(self):
    settings = {**self.arrays, **self.options}
    batch, queries, heads, _ = settings["query"].shape
    keys = settings["key"].shape[1]
    b, _, t, s = np.ogrid[:batch, :heads, :queries, :keys]
    behind = self.behind()
    visible = np.ones((batch, heads, queries, keys), bool) & settings.get("mask", True)
    if settings.get("is_causal"):
      visible &= behind >= 0
    if "local_window_size" in settings:
      left, right = np.broadcast_to(settings["local_window_size"], 2)
      visible &= (behind <= left) & (-behind <= right)
    if "query_seq_lengths" in settings:
      visible &= t < np.asarray(settings["query_seq_lengths"])[b]
    if "key_value_seq_lengths" in settings:
      visible &= s < np.asarray(settings["key_value_seq_lengths"])[b]
    if "key_value_starts" in settings:
      visible &= s >= np.asarray(settings["key_value_starts"])[b]
    if "query_segment_ids" in settings:
      visible &= settings["query_segment_ids"][b, t] == settings["key_value_segment_ids"][b, s]
    return visible

  def behind(self):
    """How far each key lies before each query, (B, 1, T, S)."""
    batch, queries = self.arrays["query"].shape[:2]
    b, _, t, s = np.ogrid[:batch, :1, :queries, : self.arrays["key"].shape[1]]
    return np.broadcast_to({**self.arrays, **self.options}.get("query_offset", 0), batch)[b] + t - s

  @functools.cached_property
  def dropout_factors(self):
    """Read from the reference, by giving it equal logits and one value for each key."""
    if not (rate := self.options.get("dropout_rate")):
      return 1
    query, keys = self.arrays["query"], self.arrays["key"].shape[1]
    value = np.broadcast_to(np.eye(keys, dtype=np.float32)[:, None], (len(query), keys, 1, keys))
    shown = nn.dot_product_attention(
      np.zeros((*query.shape[:3], 1), np.float32),
      value[..., :1],
      value,
      query_offset=self.behind()[:, 0, 0, 0],
      dropout_rate=rate,
      dropout_key=self.options["dropout_key"],
      implementation="xla",
    )
    return (np.asarray(shown).swapaxes(1, 2) > 0) / (1 - rate)

  def expected(self, dtype=np.float64):
    """The outputs, and the gradients for `cotangents`, worked out by hand in a type."""
    query, key, value, bias, slopes, sinks, table = (
      np.asarray({**self.options, **self.arrays}.get(name, 0), dtype) for name in DIFFERENTIABLE
    )
    d_output, d_log_sum_exp = (np.asarray(x, dtype) for x in self.cotangents)
    scale = dtype(self.options.get("scale", max(query.shape[-1], 1) ** -0.5))
    group = query.shape[2] // key.shape[2]
    q, d_o = query.swapaxes(1, 2), d_output.swapaxes(1, 2)
    k, v = (np.repeat(x, group, 2).swapaxes(1, 2) for x in (key, value))

    logits, cap_slope, distance = scale * q @ k.mT, 1, np.abs(self.behind()).astype(dtype)
    if cap := dtype(self.options.get("logits_soft_cap", 0)):
      logits, cap_slope = cap * np.tanh(logits / cap), np.cosh(logits / cap) ** -2
    if table.ndim:
      radius = table.shape[1] // 2
      entries = np.arange(len(table))[:, None, None], radius - self.behind().clip(-radius, radius)
      logits = logits + table[entries]
    logits = np.where(self.visible(), logits + bias - slopes[..., None, None] * distance, -np.inf)
    # A sink is one more key, whose value is 0.
    sink = sinks[:, None, None] if "sinks" in self.arrays else dtype(-np.inf)
    logits = np.concatenate([logits, np.broadcast_to(sink, (*logits.shape[:3], 1))], -1)
    peak = logits.max(-1, keepdims=True, initial=np.finfo(dtype).min)
    weights = np.exp(logits - peak)
    total = weights.sum(-1, keepdims=True)
    weights /= np.where(total > 0, total, 1)
    with np.errstate(divide="ignore"):
      log_sum_exp = (peak + np.log(total))[..., 0].swapaxes(1, 2)

    kept = np.asarray(self.dropout_factors, dtype)
    d_weights = np.pad(d_o @ v.mT * kept, ((0, 0), (0, 0), (0, 0), (0, 1)))
    centred = d_weights - (weights * d_weights).sum(-1, keepdims=True)
    d_logits = weights * (centred + d_log_sum_exp.swapaxes(1, 2)[..., None])
    d_sinks, d_logits, weights = d_logits[..., -1], d_logits[..., :-1], weights[..., :-1] * kept
    d_products = scale * d_logits * cap_slope

    def per_key_head(x):
      return x.swapaxes(1, 2).reshape(*key.shape[:3], group, x.shape[-1]).sum(3)

    gradients = {
      "query": (d_products @ k).swapaxes(1, 2),
      "key": per_key_head(d_products.mT @ q),
      "value": per_key_head(weights.mT @ d_o),
    }
    if "bias" in self.arrays:
      gradients["bias"] = sum_to(d_logits, bias.shape).reshape(bias.shape)
    if "alibi_slopes" in self.arrays:
      gradients["alibi_slopes"] = -(d_logits * distance).sum((0, 2, 3))
    if "relative_bias" in self.arrays:
      # In float64, as a long chain of roundings would flatter us in the comparison with this type.
      sums = np.zeros(table.shape, np.result_type(dtype, np.float64))
      np.add.at(sums, entries, d_logits)
      gradients["relative_bias"] = sums.astype(dtype)
    if "sinks" in self.arrays:
      gradients["sinks"] = d_sinks.sum((0, 2))
    outputs = ((weights @ v).swapaxes(1, 2), log_sum_exp)[: 1 + self.residual]
    return {"inference": outputs, "training": outputs, "gradients": gradients}

  def compile(self, implementation):
    """A function that gives what `expected` does, for this case or one with other arrays."""
    options = {"implementation": implementation, "return_residual": self.residual, **self.options}

    def attend(**arrays):
      return tuple(jax.tree.leaves(nn.dot_product_attention(**arrays, **options)))

    @jax.jit
    def run(arrays, cotangents):
      varied = {name: arrays[name] for name in DIFFERENTIABLE if name in arrays}
      outputs, pullback = jax.vjp(lambda varied: attend(**{**arrays, **varied}), varied)
      (gradients,) = pullback(cotangents[: len(outputs)])
      return {"inference": attend(**arrays), "training": outputs, "gradients": gradients}

    def results(case=self):
      return jax.block_until_ready(run(case.arrays, case.cotangents))

    results.program = run, self.arrays, self.cotangents
    return results


def sized(
  batch,
  queries,
  keys,
  heads,
  key_heads,
  width,
  value_width=None,
  *,
  dtype=jnp.float32,
  seed=0,
  **options,
):
  """A case with normal operands. Options that are arrays are traced."""
  random = np.random.default_rng(seed)
  shapes = {
    "query": (batch, queries, heads, width),
    "key": (batch, keys, key_heads, width),
    "value": (batch, keys, key_heads, width if value_width is None else value_width),
  }
  arrays = {name: random.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}
  arrays.update({name: x for name, x in options.items() if isinstance(x, np.ndarray)})
  return Case(arrays, {name: x for name, x in options.items() if name not in arrays})


def _drawn_extras(random, batch, queries, keys, heads, dtype):
  """Some of the options that JAX does not have."""
  wide = np.float64 if dtype == np.float64 else np.float32
  runs = random.choice([1, 40, 100])

  def segments(length):
    return (
      np.arange(length, dtype=np.int32) + random.integers(90, size=(batch, 1), dtype=np.int32)
    ) // np.int32(runs) % 3 - 1

  extras = [
    {"query_offset": random.integers(-3, keys + 3, batch, np.int32)},
    {"key_value_starts": random.integers(-1, keys // 2 + 1, batch, np.int32)},
    {"query_segment_ids": segments(queries), "key_value_segment_ids": segments(keys)},
    {"logits_soft_cap": random.choice([0.5, 30])},
    {"alibi_slopes": random.uniform(-0.01, 0.05, heads).astype(wide)},
    {"sinks": random.normal(2, 2, heads).astype(wide)},
    {"dropout_rate": random.choice([0.1, 0.7]), "dropout_key": jax.random.key(keys)},
  ]
  return {name: x for extra in extras if random.random() < 0.4 for name, x in extra.items()}


def drawn(seed, dtype, widths=WIDTHS, small=False):
  """A case whose sizes and options all come from the seed. A small one has many tiny heads."""
  random = np.random.default_rng(seed)

  def pick(choices):
    return choices[random.integers(len(choices))]

  def sometimes():
    return random.random() < 0.35

  batch, key_heads = pick((1, 2, 3)), pick((1, 2, 3))
  heads = key_heads * pick((1, 1, 2, 3, 4))
  queries, keys = pick(LENGTHS[:3] if sometimes() else LENGTHS), pick((*LENGTHS, 600))
  if small:
    batch, queries, keys, widths = pick((16, 17, 37)), queries % 9 + 1, keys % 19 + 1, WIDTHS[:5]
  width = pick(widths)

  def broadcast_shape():
    shape = tuple(1 if sometimes() else size for size in (batch, heads, queries, keys))
    return shape[pick((0, 0, 0, 1, 2)) :]

  options = {}
  if sometimes():
    options["is_causal"] = True
  if sometimes():
    options["local_window_size"] = (pick((0, 1, 20, 64, 100)), pick((0, 1, 20, 64)))
  if sometimes():
    options["scale"] = pick((0.0, -0.3, 0.05, 1.5 / width**0.5))
  if sometimes():
    options["bias"] = random.standard_normal(broadcast_shape()).astype(dtype)
  if sometimes():
    options["mask"] = random.random(broadcast_shape()) < pick((0.02, 0.5, 0.99))
  if sometimes():
    options["query_seq_lengths"] = random.integers(-1, queries + 2, batch, np.int32)
  if sometimes():
    options["key_value_seq_lengths"] = random.integers(-1, keys + 2, batch, np.int32)
  if seed % 3 > 0:
    extras = _drawn_extras(random, batch, queries, keys, heads, dtype)
    options |= {name: x for name, x in extras.items() if not small or name in _OF_SMALL_HEADS}
  value_width = pick(widths) if sometimes() else width
  return sized(
    batch, queries, keys, heads, key_heads, width, value_width, dtype=dtype, seed=seed, **options
  )
