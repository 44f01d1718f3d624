"""Attention problems for tests, with their answers from float64 NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import nn

DIFFERENTIABLE = ("query", "key", "value", "bias")
# Sizes round the edges of vectors, panels and tiles.
LENGTHS = (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 70, 127, 130, 197)
WIDTHS = (1, 3, 8, 16, 17, 32, 40, 64, 80)


def _sum_to(array, shape):
  shape = (1,) * (array.ndim - len(shape)) + shape
  return array.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


@dataclasses.dataclass
class Case:
  arrays: dict  # Passed as traced arguments.
  options: dict  # Passed as they are.

  @functools.cached_property
  def cotangents(self):
    query, random = self.arrays["query"], np.random.default_rng(7)
    rows = query.shape[:-1]
    output = random.standard_normal((*rows, self.arrays["value"].shape[-1])).astype(query.dtype)
    wide = np.float64 if query.dtype == np.float64 else np.float32
    return output, random.standard_normal(rows).astype(wide)

  def visible(self):
    settings = {**self.arrays, **self.options}
    batch, queries, heads, _ = settings["query"].shape
    keys = settings["key"].shape[1]
    b, _, t, s = np.ogrid[:batch, :heads, :queries, :keys]
    visible = np.ones((batch, heads, queries, keys), bool) & settings.get("mask", True)
    if settings.get("is_causal"):
      visible &= s <= t
    if "local_window_size" in settings:
      left, right = np.broadcast_to(settings["local_window_size"], 2)
      visible &= (t - s <= left) & (s - t <= right)
    if "query_seq_lengths" in settings:
      visible &= t < np.asarray(settings["query_seq_lengths"])[b]
    if "key_value_seq_lengths" in settings:
      visible &= s < np.asarray(settings["key_value_seq_lengths"])[b]
    return visible

  def expected(self):
    """The outputs, and the gradients for `cotangents`, worked out by hand."""
    query, key, value, bias = (
      np.asarray(self.arrays.get(name, 0), np.float64) for name in DIFFERENTIABLE
    )
    d_output, d_log_sum_exp = (np.asarray(x, np.float64) for x in self.cotangents)
    scale = self.options.get("scale", max(query.shape[-1], 1) ** -0.5)
    group = query.shape[2] // key.shape[2]
    q, d_o = query.swapaxes(1, 2), d_output.swapaxes(1, 2)
    k, v = (np.repeat(x, group, 2).swapaxes(1, 2) for x in (key, value))

    logits = np.where(self.visible(), scale * q @ k.mT + bias, -np.inf)
    peak = logits.max(-1, keepdims=True, initial=-1e300)
    weights = np.exp(logits - peak)
    total = weights.sum(-1, keepdims=True)
    weights /= np.where(total > 0, total, 1)
    with np.errstate(divide="ignore"):
      log_sum_exp = (peak + np.log(total))[..., 0].swapaxes(1, 2)

    d_weights = d_o @ v.mT
    centred = d_weights - (weights * d_weights).sum(-1, keepdims=True)
    d_logits = weights * (centred + d_log_sum_exp.swapaxes(1, 2)[..., None])

    def per_key_head(x):
      return x.swapaxes(1, 2).reshape(*key.shape[:3], group, x.shape[-1]).sum(3)

    gradients = {
      "query": (scale * d_logits @ k).swapaxes(1, 2),
      "key": per_key_head(scale * d_logits.mT @ q),
      "value": per_key_head(weights.mT @ d_o),
    }
    if "bias" in self.arrays:
      gradients["bias"] = _sum_to(d_logits, bias.shape).reshape(bias.shape)
    outputs = ((weights @ v).swapaxes(1, 2), log_sum_exp)
    return {"inference": outputs, "training": outputs, "gradients": gradients}

  def compile(self, implementation):
    """A function with no arguments that gives what `expected` does."""
    attend = functools.partial(
      nn.dot_product_attention, implementation=implementation, return_residual=True, **self.options
    )

    @jax.jit
    def run(arrays, cotangents):
      varied = {name: arrays[name] for name in DIFFERENTIABLE if name in arrays}
      outputs, pullback = jax.vjp(lambda varied: attend(**{**arrays, **varied}), varied)
      (gradients,) = pullback(cotangents)
      return {"inference": attend(**arrays), "training": outputs, "gradients": gradients}

    return lambda: jax.block_until_ready(run(self.arrays, self.cotangents))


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


def drawn(seed, dtype):
  """A case whose sizes and options all come from the seed."""
  random = np.random.default_rng(seed)

  def pick(choices):
    return choices[random.integers(len(choices))]

  def sometimes():
    return random.random() < 0.35

  batch, key_heads = pick((1, 2, 3)), pick((1, 2, 3))
  heads = key_heads * pick((1, 1, 2, 3, 4))
  queries, keys = pick(LENGTHS[:3] if sometimes() else LENGTHS), pick((*LENGTHS, 600))
  width = pick(WIDTHS)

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
  value_width = pick(WIDTHS) if sometimes() else width
  return sized(
    batch, queries, keys, heads, key_heads, width, value_width, dtype=dtype, seed=seed, **options
  )
