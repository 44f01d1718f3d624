"""The recurrent layers and their gradients in NumPy, in the type of the arrays given."""

import numpy as np

from jax_ext import rnn

GATES = {rnn.LSTM: 4, rnn.GRU: 3, rnn.Elman: 1}


def _sigmoid(x):
  return (1 + np.tanh(x / 2)) / 2


def _parameters(layer, flat):
  """Views of the flat format, as the manual describes it."""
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
    entry += [take(rows) if layer.bias else np.zeros(rows, flat.dtype) for _ in range(2)]
  assert used == len(flat)
  return found


# A cell takes the input's term `a`, the state, `recur(vector, rows)` and `project(vector)`. It
# gives the next state, and a function from that state's gradient to those of `a` and the state.


def _elman(layer, a, h, c, recur, project):
  b, back = recur(h)
  is_tanh = layer.nonlinearity == "tanh"
  y = np.tanh(a + b) if is_tanh else (a + b) * ((a + b).real > 0)

  def pullback(d_y, d_c):
    d_a = d_y * (1 - y * y if is_tanh else y > 0)
    return d_a, back(d_a), d_c

  return y, c, pullback


def _lstm(layer, a, h, c, recur, project):
  b, back = recur(h)
  i, f, g, o = np.split(a + b, 4, -1)
  i, f, g, o = _sigmoid(i), _sigmoid(f), np.tanh(g), _sigmoid(o)
  shown = np.tanh(memory := f * c + i * g)
  y, unproject = project(o * shown)

  def pullback(d_y, d_c):
    d_y = unproject(d_y)
    d_c = d_c + d_y * o * (1 - shown * shown)
    d_gates = g * i * (1 - i), c * f * (1 - f), i * (1 - g * g)
    d_a = np.hstack([*(d_c * each for each in d_gates), d_y * shown * o * (1 - o)])
    return d_a, back(d_a), d_c * f

  return y, memory, pullback


def _gru(layer, a, h, c, recur, project):
  first, last = slice(2 * layer.hidden_size), slice(2 * layer.hidden_size, None)
  b, back = recur(h, first)
  r, z = np.split(_sigmoid(a[:, first] + b), 2, -1)
  inner, outer = (1, r) if layer.reset_after else (r, 1)
  b_n, back_n = recur(inner * h, last)
  n = np.tanh(a[:, last] + outer * b_n)

  def pullback(d_y, d_c):
    d_n = d_y * (1 - z) * (1 - n * n)
    d_inner = back_n(d_n * outer)
    d_r = d_n * b_n if layer.reset_after else d_inner * h
    d_b = np.hstack([d_r * r * (1 - r), d_y * (h - n) * z * (1 - z)])
    return np.hstack([d_b, d_n]), back(d_b) + d_inner * inner + d_y * z, d_c

  return (1 - z) * n + z * h, c, pullback


def _step(layer, parameters, gradients, x, h, c):
  def dense(vector, matrix, bias, rows=slice(None)):
    def back(d):
      gradients[matrix][rows] += d.T @ vector
      if bias:
        gradients[bias][rows] += d.sum(0)
      return d @ parameters[matrix][rows]

    return vector @ parameters[matrix][rows].T + (parameters[bias][rows] if bias else 0), back

  def project(vector):
    return dense(vector, 2, None) if len(parameters[2]) else (vector, lambda d: d)

  a, back = dense(x, 0, 3)
  cell = {rnn.LSTM: _lstm, rnn.GRU: _gru, rnn.Elman: _elman}[type(layer)]
  h, c, pullback = cell(layer, a, h, c, lambda h, *rows: dense(h, 1, 4, *rows), project)
  return h, c, pullback, back


def run(layer, arrays, lengths, resets):
  """The outputs, and a function, to be called once, from their cotangents to the gradients."""
  x, d_weights = arrays["x"], np.zeros_like(arrays["weights"])
  (batch, steps, _), directions = x.shape, 1 + layer.bidirectional
  parameters, gradients = _parameters(layer, arrays["weights"]), _parameters(layer, d_weights)
  h_n, c_n = (
    arrays.get(name, np.zeros((len(parameters), batch, width), x.dtype)).copy()
    for name, width in (("h_0", parameters[0][1].shape[1]), ("c_0", layer.hidden_size))
  )
  valid = np.arange(steps) < (np.full(batch, steps) if lengths is None else lengths)[:, None]
  cuts = np.pad(valid & (False if resets is None else resets), ((0, 0), (0, 1)))
  tapes = []
  for first in range(0, len(parameters), directions):
    y, tape = np.zeros((batch, steps, directions, h_n.shape[-1]), x.dtype), []
    for index in range(first, first + directions):
      backward, h, c = layer.reverse != index - first, h_n[index], c_n[index]
      for t in reversed(range(steps)) if backward else range(steps):
        live, cut = valid[:, t], cuts[:, t + backward]
        h[cut], c[cut] = 0, 0
        h[live], c[live], *backs = _step(
          layer, parameters[index], gradients[index], x[live, t], h[live], c[live]
        )
        y[live, t, index - first] = h[live]
        tape.append((index, t, live, cut, *backs))
    tapes.append((np.zeros_like(x), tape))
    x = y.reshape(batch, steps, directions * h_n.shape[-1])

  def pullback(cotangents):
    d_y, d_h, d_c = (each.copy() for each in [*cotangents, np.zeros_like(c_n)][:3])
    for d_x, tape in reversed(tapes):
      d_y = np.split(d_y, directions, -1)
      for index, t, live, cut, to_cell, to_input in reversed(tape):
        total = d_h[index, live] + d_y[index % directions][live, t]
        d_a, d_h[index, live], d_c[index, live] = to_cell(total, d_c[index, live])
        d_h[index, cut], d_c[index, cut] = 0, 0
        d_x[live, t] += to_input(d_a)
      d_y = d_x
    found = {"x": d_y, "weights": d_weights, "h_0": d_h, "c_0": d_c}
    return {name: found[name] for name in arrays}

  return [x, h_n, c_n][: 2 + isinstance(layer, rnn.LSTM)], pullback
