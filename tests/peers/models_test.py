"""The examples' real models, held to their makers' implementations."""

import sys

import numpy as np
import scipy.signal
import torch
import transformers
from absl.testing import absltest, parameterized

from tests.support import harness

sys.path.insert(0, str(harness.ROOT / "examples"))
import generation  # noqa: E402
import gpt2  # noqa: E402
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


def babble(rate):
  """Synthetic vowels between silences, which a voice detector takes for speech."""
  time = np.arange(rate // 4) / rate
  pieces = [np.zeros(rate // 2)]
  for i, formants in enumerate([(730, 1090, 2440), (270, 2290, 3010), (570, 840, 2410)] * 2):
    sound = scipy.signal.sawtooth(2 * np.pi * np.cumsum(140 - 5 * i - 80 * time) / rate)
    for formant in formants:
      pole = np.exp((2j * formant - 90) * np.pi / rate)
      sound = scipy.signal.lfilter([1], np.poly([pole, pole.conjugate()]).real, sound)
    pieces.append(0.5 * sound / np.abs(sound).max() * np.sin(4 * np.pi * time) ** 0.5)
  audio = np.concatenate([*pieces, np.zeros(rate)])
  return np.float32(audio + 1e-3 * np.random.default_rng(0).standard_normal(len(audio)))


class VoiceActivityTest(harness.TestCase):
  def test_probabilities(self):
    rate, frame = voice_activity.RATE, voice_activity.FRAME
    audio = babble(rate)
    theirs = torch.jit.load(voice_activity.model_file("silero_vad.jit"))
    frames = torch.tensor(audio[: len(audio) // frame * frame]).split(frame)
    expected = np.array([theirs(each, rate).item() for each in frames])
    self.assertGreater(np.ptp(expected), 0.8)
    self.assert_close(voice_activity.speech_probabilities(voice_activity.load(), audio), expected)


if __name__ == "__main__":
  absltest.main()
