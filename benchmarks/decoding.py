"""The example's SmolLM2 on one prompt, with its matrices left to XLA and in each storage."""

import pathlib
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import llama_peer, machine, report, timing

sys.path.append(str(pathlib.Path(__file__).parent.parent / "examples"))
import generation  # noqa: E402
import smollm  # noqa: E402

STORAGES = None, "float32", "bfloat16", "int8"
PROMPT, COUNT = 256, 16


def stages(model: Any, weights: Any) -> tuple[timing.Contender, timing.Contender]:
  """Reading the prompt, and choosing tokens one at a time after it."""
  prompt = np.random.default_rng(0).integers(1000, size=(1, PROMPT), dtype=np.int32)
  state = {"cache": generation.empty_cache(model, 1, PROMPT + COUNT)}
  starts = jax.device_put(np.zeros(1, np.int32))

  def run(tokens: Any, offsets: range) -> jax.Array:
    for offset in offsets:
      hidden, state["cache"] = generation.forward(
        model, weights, state["cache"], tokens, offset, starts
      )
      tokens = generation.likeliest(model, weights, hidden)
    return jax.block_until_ready(tokens)

  first = run(prompt, range(1))
  decode = timing.Contender(lambda: run(first, range(PROMPT, PROMPT + COUNT)))
  return timing.Contender(lambda: run(prompt, range(1))), decode


def tables(rounds: int) -> Iterator[str]:
  contenders, sizes = {}, {}
  for storage in STORAGES:
    model, weights, _ = generation.load(smollm.Model, smollm.DEFAULT, storage)
    contenders[f"{storage} prefill"], contenders[f"{storage} decode"] = stages(model, weights)
    read = {key: value for key, value in weights.items() if key != "embed_tokens.weight"}
    sizes[storage] = sum(leaf.nbytes for leaf in jax.tree.leaves(read))
  seconds = timing.race(contenders, rounds, None)
  lines = []
  for storage in STORAGES:
    prefill, decode = PROMPT / seconds[f"{storage} prefill"], COUNT / seconds[f"{storage} decode"]
    line = [storage or "float32, left to XLA", f"{prefill:.0f}", f"{decode:.1f}"]
    line.append(f"{seconds['None decode'] / seconds[f'{storage} decode']:.2f}×")
    line.append(f"{decode * sizes[storage] / machine.read_bandwidth():.0%}")
    if storage and llama_peer.available():
      theirs = llama_peer.rates(model, smollm.DEFAULT, storage, PROMPT, COUNT)
      line += [f"{theirs[0]:.0f}", f"{theirs[1]:.1f}"]
    lines.append((line + ["", ""])[:7])
  header = ["SmolLM2-135M, tokens a second", "prefill", "decoding", "speed-up", "of limit"]
  yield report.markdown([*header, "llama.cpp: prefill", "decoding"], lines)
