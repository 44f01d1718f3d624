"""Recurrent problems for tests, with their answers from float64 NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import rnn

KINDS = {
  "lstm": rnn.LSTM,
  "lstm_projected": functools.partial(rnn.LSTM, proj_size=7),
  "gru": rnn.GRU,
  "gru_reset_before": functools.partial(rnn.GRU, reset_after=False),
  "elman_tanh": rnn.Elman,
  "elman_relu": functools.partial(rnn.Elman, nonlinearity="relu"),
}
GATES = {rnn.LSTM: 4, rnn.GRU: 3, rnn.Elman: 1}


def _sigmoid(x):
  return (1 + np.tanh(x / 2)) / 2


def _parameters(layer, flat):
  """Reads the flat format as the manual describes it."""
  rows, directions = GATES[type(layer)] * layer.hidden_size, 1 + layer.bidirectional
  projected = getattr(layer, "proj_size", 0)
  outputs, used = projected or layer.hidden_size, 0

  def take(*shape):
    nonlocal used
    used += np.prod(shape)
    return flat[used - np.prod(shape) : used].reshape(shape)

  found = []
  for index in range(layer.num_layers * directions):
    inputs = layer.input_size if index < directions else directions * outputs
    found.append([take(rows, inputs), take(rows, outputs), take(projected, layer.hidden_size)])
  for entry in found:
    entry += [take(rows), take(rows)] if layer.bias else [np.zeros(rows)] * 2
  assert used == len(flat)
  return found


def _step(layer, parameters, x, h, c):
  w_ih, w_hh, w_hr, b_ih, b_hh = parameters
  a, b = x @ w_ih.T + b_ih, h @ w_hh.T + b_hh
  if isinstance(layer, rnn.Elman):
    return (np.tanh(a + b) if layer.nonlinearity == "tanh" else (a + b) * ((a + b).real > 0)), c
  if isinstance(layer, rnn.LSTM):
    i, f, g, o = np.split(a + b, 4, -1)
    c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
    h = _sigmoid(o) * np.tanh(c)
    return (h @ w_hr.T if len(w_hr) else h), c
  n = slice(2 * layer.hidden_size, None)
  r, z, _ = np.split(_sigmoid(a + b), 3, -1)
  recurrent = r * b[:, n] if layer.reset_after else (r * h) @ w_hh[n].T + b_hh[n]
  return (1 - z) * np.tanh(a[:, n] + recurrent) + z * h, c


@dataclasses.dataclass
class Case:
  layer: object
  arrays: dict  # x, weights, and perhaps h_0 and c_0.
  lengths: np.ndarray | None = None
  resets: np.ndarray | None = None

  def forward(self, arrays):
    """Works on complex arrays too, whose imaginary parts then carry a derivative."""
    layer, x = self.layer, arrays["x"]
    batch, steps, _ = x.shape
    parameters, directions = _parameters(layer, arrays["weights"]), 1 + layer.bidirectional
    h_n = arrays.get(
      "h_0", np.zeros((len(parameters), batch, parameters[0][1].shape[1]), x.dtype)
    ).copy()
    c_n = arrays.get("c_0", np.zeros((len(parameters), batch, layer.hidden_size), x.dtype)).copy()
    valid = (
      np.arange(steps) < (np.full(batch, steps) if self.lengths is None else self.lengths)[:, None]
    )
    cuts = np.pad(valid & (False if self.resets is None else self.resets), ((0, 0), (0, 1)))
    for first in range(0, len(parameters), directions):
      y = np.zeros((batch, steps, directions, h_n.shape[-1]), x.dtype)
      for direction in range(directions):
        backward, h, c = layer.reverse != direction, h_n[first + direction], c_n[first + direction]
        for t in reversed(range(steps)) if backward else range(steps):
          live, cut = valid[:, t], cuts[:, t + backward]
          h[cut], c[cut] = 0, 0
          h[live], c[live] = _step(
            layer, parameters[first + direction], x[live, t], h[live], c[live]
          )
          y[live, t, direction] = h[live]
      x = y.reshape(batch, steps, directions * h_n.shape[-1])
    return [x, h_n, c_n] if isinstance(layer, rnn.LSTM) else [x, h_n]

  @functools.cached_property
  def wide(self):
    return {name: np.float64(x) for name, x in self.arrays.items()}

  @functools.cached_property
  def outputs(self):
    return self.forward(self.wide)

  @functools.cached_property
  def cotangents(self):
    random = np.random.default_rng(3)
    return [random.standard_normal(y.shape).astype(self.arrays["x"].dtype) for y in self.outputs]

  @functools.cached_property
  def probes(self):
    """For each array, a random direction and the exact derivative along it, by a complex step."""
    random, found = np.random.default_rng(4), {}
    for name, array in self.wide.items():
      direction = random.standard_normal(array.shape)
      moved = {key: x + 1e-30j * (direction if key == name else 0) for key, x in self.wide.items()}
      pairs = zip(self.forward(moved), self.cotangents, strict=True)
      found[name] = direction, sum((y.imag * np.float64(d_y)).sum() for y, d_y in pairs) * 1e30
    return found

  def apply(self, implementation, arrays):
    layer = dataclasses.replace(self.layer, implementation=implementation)
    state = (
      (arrays.get("h_0"), arrays.get("c_0")) if isinstance(layer, rnn.LSTM) else arrays.get("h_0")
    )
    lengths = None if self.lengths is None else jnp.asarray(self.lengths)
    return jax.tree.leaves(
      layer(arrays["weights"], arrays["x"], state, lengths, resets=self.resets)
    )

  def compile(self, implementation):
    """A function with no arguments that gives the outputs, and the gradients for `cotangents`."""

    @jax.jit
    def run(arrays, cotangents):
      function = functools.partial(self.apply, implementation)
      outputs, pullback = jax.vjp(function, arrays)
      return {
        "inference": function(arrays),
        "training": outputs,
        "gradients": pullback(cotangents)[0],
      }

    return lambda: jax.block_until_ready(run(self.arrays, self.cotangents))


def sized(layer, batch, steps, *, dtype=jnp.float32, seed=0, states=True, **options):
  random = np.random.default_rng(seed)
  count = layer.num_layers * (1 + layer.bidirectional)
  shapes = {"x": (batch, steps, layer.input_size)}
  if states:
    shapes["h_0"] = (count, batch, getattr(layer, "proj_size", 0) or layer.hidden_size)
  if states and isinstance(layer, rnn.LSTM):
    shapes["c_0"] = (count, batch, layer.hidden_size)
  arrays = {name: random.standard_normal(shape) for name, shape in shapes.items()}
  arrays["weights"] = random.uniform(-1, 1, layer.num_params) / (layer.hidden_size + 1) ** 0.5
  return Case(layer, {name: x.astype(dtype) for name, x in arrays.items()}, **options)


def drawn(seed, kind, dtype, small=False):
  """A case whose sizes and options all come from the seed."""
  random = np.random.default_rng(seed)

  def pick(*choices):
    choices = choices[:4] if small else choices
    return choices[random.integers(len(choices))]

  options = {"proj_size": pick(1, 7, 16, 33)} if kind == "lstm_projected" else {}
  layer = KINDS[kind](
    pick(1, 3, 16, 21, 40),
    pick(1, 2, 8, 15, 16, 17, 33, 64, 70),
    pick(1, 1, 2, 3),
    bidirectional=pick(False, True),
    reverse=pick(False, False, True),
    bias=pick(True, True, True, False),
    **options,
  )
  batch, steps = pick(1, 2, 3, 6, 7, 13, 30), pick(1, 2, 5, 9, 20)
  return sized(
    layer,
    batch,
    steps,
    dtype=dtype,
    seed=seed,
    states=pick(True, True, False),
    lengths=pick(None, random.integers(-1, steps + 2, batch, np.int32)),
    resets=pick(None, None, random.random((batch, steps)) < 0.3),
  )
