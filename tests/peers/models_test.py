"""The examples' real models, held to their makers' implementations."""

import sys

import numpy as np
import torch
import transformers
from absl.testing import absltest

from tests import harness

sys.path.insert(0, str(harness.ROOT / "examples"))
import gpt2  # noqa: E402

PROMPT = "The quick brown fox jumps over the lazy dog, and then, " * 8 + "after a long while,"


class Gpt2Test(harness.TestCase):
  def test_logits_and_greedy_tokens(self):
    name = "distilbert/distilgpt2"
    config, weights, tokenizer = gpt2.load(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    for text in (PROMPT, "Scientists have found that"):
      prompt = tokenizer.encode(text).ids
      with torch.no_grad():
        expected_logits = theirs(torch.tensor([prompt])).logits[0].numpy()
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
      cache = gpt2.empty_cache(config, len(prompt))
      logits, _ = gpt2.forward(config, weights, cache, np.int32(prompt), 0)
      self.assert_close(logits, expected_logits)
      tokens = list(gpt2.generate(config, weights, prompt, 20))
      self.assertEqual(tokens, expected[0, len(prompt) :].tolist())


if __name__ == "__main__":
  absltest.main()
