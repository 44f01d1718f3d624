"""What narrow weights cost the examples' models."""

import pydoc_data.topics
from collections.abc import Iterator
from typing import NamedTuple

import generation
import jax.numpy as jnp
import numpy as np
import voice_activity

from benchmarks import report
from benchmarks.peers import llama_cpp
from benchmarks.settings import Settings
from benchmarks.workloads import STORAGES, language_models, speech
from jax_ext import nn

_LLAMA_CPP = ("int8", "Q8_0"), ("int4", "Q4_0")
_NOISES = 0.0, 0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.3  # The louder ones bring close decisions.


class Predictions(NamedTuple):
  perplexity: float
  likeliest: np.ndarray  # The token at each place.


def _predict(
  model: generation.Model,
  weights: generation.Weights,
  text: np.ndarray,
  settings: Settings,
  cache_type: str,
) -> Predictions:
  windows, length = settings.pick((16, 512), (1, 8))
  losses, likeliest = [], []
  for start in np.linspace(0, len(text) - length - 1, windows, dtype=int):
    tokens, following = text[None, start : start + length], text[start + 1 : start + length + 1]
    cache = generation.empty_cache(model, 1, length, cache_type)
    hidden, _ = generation.forward(model, weights, cache, tokens, 0, np.zeros(1, np.int32))
    logs = nn.log_softmax(model.logits(weights, hidden[0]))
    losses.append(-logs[jnp.arange(length), following].mean())
    likeliest.append(logs.argmax(-1))
  return Predictions(float(np.exp(np.mean(losses))), np.array(likeliest))


def _noisy_speech(settings: Settings) -> np.ndarray:
  clean = speech.babble(voice_activity.RATE)
  noise = np.random.default_rng(1).standard_normal(len(clean), np.float32)
  return np.concatenate([clean + level * noise for level in settings.pick(_NOISES, _NOISES[:1])])


def _language_model(settings: Settings) -> str:
  model, tensors = language_models.smollm2(settings)
  text = language_models.smollm2_tokens("\n".join(pydoc_data.topics.topics.values()), settings)
  rows = [(each, None) for each in STORAGES if "float" in each] + [
    *language_models.INTEGER_STORAGES
  ]
  predictions = {}
  for row in settings.pick(rows, (rows[0], rows[-1])):
    weights = generation.prepare(model, tensors, *row)
    name, cache_type = language_models.storage_name(*row), generation.cache_type(row[0])
    predictions[name] = _predict(model, weights, text, settings, cache_type)
  for storage, name in settings.pick(_LLAMA_CPP, _LLAMA_CPP[-1:]):
    weights = generation.prepare(model, llama_cpp.rounded(tensors, storage), "float32")
    predictions[f"llama.cpp's {name} weights"] = _predict(model, weights, text, settings, "float16")
  exact, lines = predictions["float32"], []
  for name, (perplexity, likeliest) in predictions.items():
    is_rounded_more = "int4" in name or "Q4" in name or "activations" in name
    loss = perplexity / exact.perplexity - 1
    assert abs(loss) < (0.5 if is_rounded_more else 0.01), f"{name} strays too far"
    same = np.mean(likeliest == exact.likeliest)
    lines.append([name, f"{perplexity:.3f}", f"{loss:+.1%}", f"{same:.1%}"])
  return report.markdown(["SmolLM2-135M", "perplexity", "change", "same likeliest token"], lines)


def _voice_detector(settings: Settings) -> str:
  audio, chances, lines = _noisy_speech(settings), {}, []
  for storage in settings.pick(STORAGES, ("float32", "int8")):
    detector = voice_activity.load(storage)
    chances[storage] = np.asarray(voice_activity.speech_probabilities(detector, audio))
  for storage, own in chances.items():
    np.testing.assert_allclose(own, chances["float32"], atol=0.1, equal_nan=False)
    changed = (own > 0.5) != (chances["float32"] > 0.5)
    largest = np.abs(own - chances["float32"]).max()
    lines.append([storage, f"{changed.sum()} of {len(changed)}", f"{largest:.4f}"])
  header = ["voice detector", "decisions changed", "largest change in probability"]
  return report.markdown(header, lines)


def tables(settings: Settings) -> Iterator[str]:
  yield _language_model(settings)
  yield _voice_detector(settings)
