"""The long form, with the signatures of `jax.experimental.rnn`."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jax_ext._src.operation import REFERENCE
from jax_ext._src.recurrent import cells, layers
from jax_ext._src.recurrent.layout import Layout


def _options(*values: Any) -> dict[str, Any]:
  names = "bidirectional", "dropout", "bias", "reverse", "precision", "implementation"
  return dict(zip(names, values, strict=True))


def lstm(
  x: ArrayLike,
  h_0: ArrayLike | None,
  c_0: ArrayLike | None,
  weights: ArrayLike,
  seq_lengths: ArrayLike | None,
  input_size: int,
  hidden_size: int,
  num_layers: int,
  dropout: float,
  bidirectional: bool,
  precision: Any = None,
  *,
  proj_size: int = 0,
  bias: bool = True,
  reverse: bool = False,
  resets: ArrayLike | None = None,
  dropout_key: jax.Array | None = None,
  implementation: str | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
  """Runs a stack of LSTM layers over a batch of sequences.

      i, f, g, o = split(W_ih x + b_ih + W_hh h + b_hh)
      c = sigmoid(f) * c + sigmoid(i) * tanh(g)
      h = sigmoid(o) * tanh(c), then times W_hr if there is a projection

  In the shapes, B is the batch, T the time, L the layers, D the directions, H the hidden size, and
  P is `proj_size` or else H. States are indexed by `layer * D + direction`.

  Args:
    x: `(B, T, input_size)`.
    h_0: `(L * D, B, P)`, or None for zeros.
    c_0: `(L * D, B, H)`, or None for zeros.
    weights: flat, as `init_lstm_weight` and `pack_lstm_weights` make them.
    seq_lengths: `(B,)` integers, or None for T. Past its length a sequence's input may hold
      anything, and its output is 0. NumPy values and lists must lie in `0..T`, and JAX arrays are
      clamped to it.
    input_size: the width of `x`.
    hidden_size: H.
    num_layers: L.
    dropout: the rate at which the outputs of all layers but the last are dropped.
    bidirectional: whether each layer also runs backward from each sequence's last valid step.
    precision: of the matrix products, as in `jnp.dot`. It governs cuDNN's use of TF32; the CPU
      kernels and MIOpen always use full precision.
    proj_size: the width to which each output is projected, or 0 for no projection.
    bias: whether the weights include biases.
    reverse: whether the first direction is the backward one.
    resets: `(B, T)` booleans. True at step t starts a new episode there: whichever of steps t - 1
      and t runs second gets a state of zeros.
    dropout_key: a random key; needed unless `dropout` is 0.
    implementation: `None` for the best on the platform, `"cpu"` for the fused CPU kernels,
      `"cudnn"` or `"miopen"` for NVIDIA's or AMD's, or `"xla"` for plain JAX. A named one that
      cannot serve the call raises `ValueError`.

  Returns:
    `(y, h_n, c_n)`: the last layer's outputs, `(B, T, D * P)`, and the final states, in the common
    type of the inputs. 16-bit types are computed in float32.

  Example:
    >>> weights = rnn.init_lstm_weight(jax.random.key(0), 3, 5, 2, True)
    >>> y, h, c = rnn.lstm(jnp.ones((4, 7, 3)), None, None, weights, None, 3, 5, 2, 0.0, True)
    >>> y.shape, h.shape
    ((4, 7, 10), (4, 4, 5))
  """
  options = _options(bidirectional, dropout, bias, reverse, precision, implementation)
  layer = layers.LSTM(input_size, hidden_size, num_layers, proj_size=proj_size, **options)
  return layers.run(layer, x, (h_0, c_0), weights, seq_lengths, resets, dropout_key)


def gru(
  x: ArrayLike,
  h_0: ArrayLike | None,
  weights: ArrayLike,
  seq_lengths: ArrayLike | None,
  input_size: int,
  hidden_size: int,
  num_layers: int,
  dropout: float,
  bidirectional: bool,
  precision: Any = None,
  *,
  reset_after: bool = True,
  bias: bool = True,
  reverse: bool = False,
  resets: ArrayLike | None = None,
  dropout_key: jax.Array | None = None,
  implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
  """Runs a stack of GRU layers and returns `(y, h_n)`. Shapes and arguments are as in `lstm`.

      r = sigmoid(W_ir x + b_ir + W_hr h + b_hr)
      z = sigmoid(W_iz x + b_iz + W_hz h + b_hz)
      n = tanh(W_in x + b_in + r * (W_hn h + b_hn))
      h = (1 - z) * n + z * h

  With `reset_after=False`, `n = tanh(W_in x + b_in + W_hn (r * h) + b_hn)`.

  >>> weights = rnn.init_gru_weight(jax.random.key(0), 3, 5, 1, False)
  >>> rnn.gru(jnp.ones((4, 7, 3)), None, weights, None, 3, 5, 1, 0.0, False)[0].shape
  (4, 7, 5)
  """
  options = _options(bidirectional, dropout, bias, reverse, precision, implementation)
  layer = layers.GRU(input_size, hidden_size, num_layers, reset_after=reset_after, **options)
  return layers.run(layer, x, (h_0,), weights, seq_lengths, resets, dropout_key)


def elman(
  x: ArrayLike,
  h_0: ArrayLike | None,
  weights: ArrayLike,
  seq_lengths: ArrayLike | None,
  input_size: int,
  hidden_size: int,
  num_layers: int,
  dropout: float,
  bidirectional: bool,
  precision: Any = None,
  *,
  nonlinearity: str = "tanh",
  bias: bool = True,
  reverse: bool = False,
  resets: ArrayLike | None = None,
  dropout_key: jax.Array | None = None,
  implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
  """Runs a stack of Elman layers and returns `(y, h_n)`. Shapes and arguments are as in `lstm`.

      h = f(W_ih x + b_ih + W_hh h + b_hh), where `nonlinearity` names f: "tanh" or "relu"

  >>> weights = rnn.init_elman_weight(jax.random.key(0), 3, 5, 1, False)
  >>> rnn.elman(jnp.ones((4, 7, 3)), None, weights, None, 3, 5, 1, 0.0, False)[0].shape
  (4, 7, 5)
  """
  options = _options(bidirectional, dropout, bias, reverse, precision, implementation)
  layer = layers.Elman(input_size, hidden_size, num_layers, nonlinearity=nonlinearity, **options)
  return layers.run(layer, x, (h_0,), weights, seq_lengths, resets, dropout_key)


def lstm_ref(
  x: ArrayLike,
  h_0: ArrayLike | None,
  c_0: ArrayLike | None,
  W_ih: dict[int, jax.Array],
  W_hh: dict[int, jax.Array],
  b_ih: dict[int, jax.Array],
  b_hh: dict[int, jax.Array],
  seq_lengths: ArrayLike | None,
  input_size: int,
  hidden_size: int,
  num_layers: int,
  dropout: float,
  bidirectional: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
  """`lstm` in plain JAX, on the weights that `unpack_lstm_weights` gives. `dropout` must be 0.

  >>> parts = rnn.unpack_lstm_weights(jnp.zeros(84), 2, 3, 1, False)
  >>> rnn.lstm_ref(jnp.ones((4, 7, 2)), None, None, *parts, None, 2, 3, 1, 0.0, False)[0].shape
  (4, 7, 3)
  """
  if dropout != 0:
    raise ValueError(f"dropout: expected 0, because only `lstm` takes a key, got {dropout}")
  sizes = input_size, hidden_size, num_layers
  layout = Layout.checked(cells.LSTM.gates, *sizes, bidirectional)
  weights = layout.pack({"W_ih": W_ih, "W_hh": W_hh, "b_ih": b_ih, "b_hh": b_hh})
  return lstm(x, h_0, c_0, weights, seq_lengths, *sizes, 0, bidirectional, implementation=REFERENCE)
