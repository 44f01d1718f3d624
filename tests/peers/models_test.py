"""The examples' real models, held to their makers' implementations."""

import sys

import jax
import numpy as np
import torch
import transformers
from absl.testing import absltest, parameterized

import jax_ext
from benchmarks.workloads.speech import babble
from jax_ext import nn
from tests.support import harness

sys.path.insert(0, str(harness.ROOT / "examples"))
import generation  # noqa: E402
import gpt2  # noqa: E402
import layer_norm_lstm  # noqa: E402
import minilm  # noqa: E402
import sampling  # noqa: E402
import smollm  # noqa: E402
import voice_activity  # noqa: E402

PROMPT = "The quick brown fox jumps over the lazy dog, and then, " * 8 + "after a long while,"


class LanguageModelsTest(harness.TestCase):
  @parameterized.parameters(gpt2, smollm)
  def test_logits_and_greedy_tokens_of_a_padded_batch(self, example):
    model, weights, tokenizer = generation.load(example.Model, example.DEFAULT)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(example.DEFAULT, dtype=torch.float32)
    prompts = [tokenizer.encode(text).ids for text in (PROMPT, "Scientists have found that")]
    tokens, starts = generation.pad_left(prompts)
    cache = generation.empty_cache(model, len(prompts), tokens.shape[1] + 5)
    hidden, _ = generation.forward(model, weights, cache, tokens, 0, starts)
    logits = model.logits(weights, hidden)
    continuations = generation.generate(model, weights, prompts, 20)
    for row, prompt in enumerate(prompts):
      ids = torch.tensor([prompt])
      with torch.no_grad():
        self.assert_close(logits[row, starts[row] :], theirs(ids).logits[0])
        expected = theirs.generate(ids, max_new_tokens=20, do_sample=False, eos_token_id=None)
      self.assertEqual(continuations[row].tolist(), expected[0, len(prompt) :].tolist())

  def test_narrow_weights_give_the_model_on_the_rounded_ones(self):
    model, weights, tokenizer = generation.load(gpt2.Model, gpt2.DEFAULT, "int8")
    rounded = {
      k: x.unpack() if isinstance(x, nn.PreparedWeights) else x for k, x in weights.items()
    }
    tokens, starts = generation.pad_left([tokenizer.encode(PROMPT).ids])

    def logits(weights):
      cache = generation.empty_cache(model, *tokens.shape)
      return model.logits(weights, generation.forward(model, weights, cache, tokens, 0, starts)[0])

    self.assert_close(logits(weights), logits(rounded))
    greedy = generation.generate(model, weights, tokens, 3)
    np.testing.assert_array_equal(generation.generate(model, weights, tokens, 3, 1e-6), greedy)


class SamplingTest(harness.TestCase):
  @parameterized.parameters(1e-6, 0.3, 0.9, 1.0)
  def test_top_p_draws_as_a_sort_would(self, p):
    random, draws = np.random.default_rng(0), 10_000
    logits = np.float32(random.normal(size=700) * 3).round()  # So that the edge cuts through a tie.
    logits[::7] = -np.inf
    order = np.argsort(-logits, kind="stable")
    chances = np.exp(np.float64(logits[order]))
    expected = np.zeros(len(logits))
    expected[order] = np.where(chances.cumsum() - chances < p * chances.sum(), chances, 0)
    expected *= draws / expected.sum()
    tokens = jax.jit(sampling.top_p)(jax.random.key(0), np.tile(logits, (draws, 1)), p)
    counts = np.bincount(tokens, minlength=len(logits))
    self.assertEqual(counts[expected == 0].sum(), 0)
    np.testing.assert_array_less(np.abs(counts - expected), 4 * np.sqrt(expected) + 3)


class EncoderTest(harness.TestCase):
  def test_hidden_states_of_a_padded_batch(self):
    encode, weights = minilm.fetch()
    tokens, is_real = minilm.tokenize([PROMPT, "Scientists have found that"])
    with torch.no_grad():
      theirs = transformers.AutoModel.from_pretrained(minilm.DEFAULT)
      expected = theirs(torch.tensor(tokens), torch.tensor(is_real)).last_hidden_state.numpy()
    fused = jax.jit(jax_ext.fuse(encode))
    self.assert_close(
      fused(jax_ext.prepare(encode, weights, tokens, is_real), tokens, is_real), expected
    )
    narrow = jax_ext.prepare(encode, weights, tokens, is_real, dtype="int8", activations="int8")
    ours = minilm.pool(fused(narrow, tokens, is_real), is_real)
    self.assertGreater((ours * minilm.pool(expected, is_real)).sum(-1).min(), 0.995)


class VoiceActivityTest(harness.TestCase):
  def test_probabilities(self):
    rate, frame = voice_activity.RATE, voice_activity.FRAME
    audio = babble(rate)
    theirs = torch.jit.load(voice_activity.model_file("silero_vad.jit"))
    frames = torch.tensor(audio[: len(audio) // frame * frame]).split(frame)
    expected = np.array([theirs(each, rate).item() for each in frames])
    self.assertGreater(np.ptp(expected), 0.8)
    self.assert_close(voice_activity.speech_probabilities(voice_activity.load(), audio), expected)
    narrow = voice_activity.speech_probabilities(voice_activity.load("int8"), audio)
    clear = np.abs(expected - 0.5) > 0.1
    np.testing.assert_array_equal(np.asarray(narrow)[clear] > 0.5, expected[clear] > 0.5)


class LayerNormLstmTest(harness.TestCase):
  def test_it_learns_as_the_scan_does(self):
    ours, plain = (layer_norm_lstm.train(20, 32, name) for name in ("cpu", "xla"))
    self.assertLess(ours, 5)  # A guess takes 7 bits.
    self.assertAlmostEqual(ours, plain, delta=0.01)


if __name__ == "__main__":
  absltest.main()
