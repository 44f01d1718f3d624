"""Runs a jax_ext that was installed with no compiler: plain JAX, and one warning that says why."""

import warnings

import jax
import numpy as np

from jax_ext import nn, rnn

x = np.random.default_rng(0).standard_normal((2, 70, 2, 16), np.float32)
layer = rnn.LSTM(16, 8)

with warnings.catch_warnings(record=True) as caught:
  warnings.simplefilter("always")
  attended = nn.dot_product_attention(x, x, x)
  y, _ = layer(layer.init(jax.random.key(0)), attended.sum(2))

np.testing.assert_allclose(attended, jax.nn.dot_product_attention(x, x, x), atol=1e-5)
assert np.isfinite(y).all()
(message,) = (str(each.message) for each in caught)
assert "there is no missing-compiler" in message and "CXX" in message, message
print(message)
