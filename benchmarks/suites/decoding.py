"""The example's SmolLM2 on one prompt, with its matrices left to XLA and in each storage."""

from collections.abc import Callable, Iterator

import generation
import jax
import jax.numpy as jnp
import numpy as np
import sampling

from benchmarks import machine, report, timing
from benchmarks.peers import llama_cpp
from benchmarks.settings import Settings
from benchmarks.timing import Contender
from benchmarks.workloads import language_models

_PLAIN, _FLOAT32 = (None, None), ("float32", None)
_ROWS = _PLAIN, _FLOAT32, ("bfloat16", None), *language_models.INTEGER_STORAGES


def _prefill_and_decode(
  model: generation.Model,
  weights: generation.Weights,
  prompt: np.ndarray,
  count: int,
  cache_type: str,
) -> tuple[Contender, Contender]:
  """Reading the prompt, which gives its hidden states, and choosing `count` tokens after it."""
  length = prompt.shape[1]
  cache = generation.empty_cache(model, 1, length + count, cache_type)
  starts, keys = jax.device_put(np.zeros(1, np.int32)), jax.random.split(jax.random.key(0), count)
  key = keys[0]

  def prefill() -> tuple[jax.Array, jax.Array]:
    nonlocal cache
    hidden, cache = generation.forward(model, weights, cache, prompt, 0, starts)
    return jax.block_until_ready((hidden, generation.choose(model, weights, hidden, key)))

  def decode() -> jax.Array:
    nonlocal cache
    tokens, cache = generation.decode(model, weights, cache, first, length, starts, keys)
    return tokens.block_until_ready()

  _, first = prefill()
  return Contender(prefill).first_result(), Contender(decode)


def _sampling(settings: Settings) -> str:
  logits = 3 * jax.random.normal(jax.random.key(0), (1, settings.pick(49152, 300)))

  def by_sorting(key: jax.Array, logits: jax.Array, p: float) -> jax.Array:
    order = jnp.argsort(-logits[0])
    chances = jax.nn.softmax(logits[0, order])
    inside = chances.cumsum() - chances < p
    return order[jax.random.categorical(key, jnp.where(inside, logits[0, order], -jnp.inf))]

  ways = {"the example's": sampling.top_p, "by a sort": by_sorting}
  keys = jax.random.split(jax.random.key(1), settings.pick(16, 1))

  def for_each_key(draw: Callable[..., jax.Array]) -> Contender:
    return timing.jitted(lambda x: jax.lax.map(lambda key: draw(key, x, 0.9), keys), logits)

  seconds = timing.race({name: for_each_key(draw) for name, draw in ways.items()}, settings, None)
  lines = [[name, report.milliseconds(time / len(keys))] for name, time in seconds.items()]
  return report.markdown([f"top-p of 0.9 over {logits.size:,} logits", "ms a token"], lines)


def tables(settings: Settings) -> Iterator[str]:
  model, tensors = language_models.smollm2(settings)
  vocabulary, length, count = settings.pick((1000, 256, 16), (256, 8, 2))
  prompt = np.random.default_rng(0).integers(vocabulary, size=(1, length), dtype=np.int32)
  rows, contenders, bytes_read = settings.pick(_ROWS, (_PLAIN, _FLOAT32, _ROWS[-1])), {}, {}
  for row in rows:
    weights = generation.prepare(model, tensors, *row)
    stages = _prefill_and_decode(model, weights, prompt, count, generation.cache_type(row[0]))
    contenders[f"{row} prefill"], contenders[f"{row} decode"] = stages
    bytes_read[row] = sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
  # The quality suite measures how far the narrow types stray.
  exact = {name: contenders[name] for name in (f"{_PLAIN} prefill", f"{_FLOAT32} prefill")}
  timing.check_agreement(exact, 1e-3)
  seconds = timing.race(contenders, settings, None)
  bandwidth, lines = machine.limits(settings.tiny).read_bandwidth, []
  for row in rows:
    storage, activations = row
    prefill, decode = length / seconds[f"{row} prefill"], count / seconds[f"{row} decode"]
    theirs = ["", ""]
    # llama.cpp rounds the activations whenever the weights are integers.
    if storage and (activations or "float" in storage) and llama_cpp.available():
      their_prefill, their_decode = llama_cpp.rates(model, tensors, storage, length, count)
      theirs = [f"{their_prefill:.0f}", f"{their_decode:.1f}"]
    lines.append(
      [
        language_models.storage_name(*row),
        f"{bytes_read[row] / 1e6:.0f}",
        f"{prefill:.0f}",
        f"{decode:.1f}",
        f"{seconds[f'{_PLAIN} decode'] / seconds[f'{row} decode']:.2f}×",
        f"{decode * bytes_read[row] / bandwidth:.0%}",
        *theirs,
      ]
    )
  header = ["SmolLM2-135M, tokens a second", "MB", "prefill", "decoding", "speed-up", "of limit"]
  yield report.markdown([*header, "llama.cpp: prefill", "decoding"], lines)
  yield _sampling(settings)
