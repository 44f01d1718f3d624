"""The workloads in JAX alone, as a careful user would write them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import Contender, PyTree, jitted
from benchmarks.workloads.attention import Attention
from benchmarks.workloads.cells import CellLoop
from benchmarks.workloads.dense import Dense
from benchmarks.workloads.linear_recurrence import LinearRecurrence, in_jax
from benchmarks.workloads.recurrent import Parts, Recurrent

Array = jax.Array
States = tuple[Array, ...]


def attention(workload: Attention) -> list[Contender]:
  return [workload.ours(jax)]


def _next_states(states: States, inputs: Array, hidden: Array) -> States:
  """From the two products. Their width tells the cell: an LSTM, a GRU or Elman's."""
  gates = hidden.shape[-1] // states[0].shape[-1]
  if gates == 4:
    i, f, g, o = jnp.split(inputs + hidden, 4, -1)
    c = jax.nn.sigmoid(f) * states[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c
  if gates == 3:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = jnp.split(inputs, 3, -1), jnp.split(hidden, 3, -1)
    n = jnp.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n)
    return (n + jax.nn.sigmoid(x_z + h_z) * (states[0] - n),)
  return (jnp.tanh(inputs + hidden),)


def layer_step(weights: dict[str, np.ndarray], x: np.ndarray, state: PyTree) -> list[Contender]:
  """One layer's `step`, with the matrices stored by outputs, and by inputs."""

  def step(product: Callable[..., Array], w: dict[str, Array], x: Array, state: PyTree) -> PyTree:
    states = tuple(each[0] for each in jax.tree.leaves(state))
    inputs = product(x, w["weight_ih_l0"]) + w["bias_ih_l0"]
    new = _next_states(states, inputs, product(states[0], w["weight_hh_l0"]) + w["bias_hh_l0"])
    return new[0], [each[None] for each in new]

  by_inputs = {name: np.ascontiguousarray(array.T) for name, array in weights.items()}
  return [
    jitted(functools.partial(step, product), own, x, state)
    for product, own in ((jnp.inner, weights), (jnp.matmul, by_inputs))
  ]


def _recurrent_step(
  w_hh: Array, b_hh: Array, states: States, now: tuple[Array, Array | None]
) -> tuple[States, Array]:
  inputs, valid = now
  new = _next_states(states, inputs, states[0] @ w_hh + b_hh)
  if valid is None:
    return new, new[0]
  kept = jax.tree.map(functools.partial(jnp.where, valid), new, states)
  return kept, jnp.where(valid, new[0], 0)


def recurrent(workload: Recurrent) -> list[Contender]:
  """Time-major, with the input product outside the loop and the matrices transposed beforehand."""

  def run(parts: Parts, x: Array, states: States, lengths: Array | None) -> PyTree:
    w_ih, w_hh, b_ih, b_hh = parts
    valid = None
    if lengths is not None:
      valid = jnp.arange(workload.steps)[:, None, None] < lengths[:, None]
    x, finals = x.swapaxes(0, 1), []
    for first in range(0, len(w_ih), workload.directions):
      outputs = []
      for i in range(first, first + workload.directions):
        step = functools.partial(_recurrent_step, w_hh[i], b_hh[i])
        initial = tuple(state[i] for state in states)
        final, y = jax.lax.scan(step, initial, (x @ w_ih[i] + b_ih[i], valid), reverse=i > first)
        outputs.append(y)
        finals.append(final)
      x = jnp.concatenate(outputs, -1)
    return x.swapaxes(0, 1), finals

  def transposed(parts: Parts) -> Parts:
    return jax.tree.map(lambda array: np.ascontiguousarray(array.T), parts)

  def with_flat_gradient(results: PyTree) -> list[Array]:
    y, x_gradient, part_gradients = results
    return [y, x_gradient, workload.pack(transposed(part_gradients))]

  inputs = workload.inputs()
  contender = workload.in_jax(run, transposed(workload.unpack(inputs.weights)), inputs)
  return [Contender(contender.run, with_flat_gradient) if workload.training else contender]


def _scanned(
  step: Callable[..., tuple[Array, Array]], state: Array, *series: Array
) -> tuple[Array, Array]:
  time_major = [x.swapaxes(0, 1) for x in series]
  state, y = jax.lax.scan(lambda state, now: step(state, *now), state, time_major)
  return y.swapaxes(0, 1), state


def _attention_step(
  state: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array | None = None
) -> tuple[Array, Array]:
  state *= jnp.exp(log_decay)[..., None, None]
  if beta is not None:
    v = beta[..., None] * (v - jnp.einsum("bhkv,bhk->bhv", state, k))
  state += k[..., None] * v[..., None, :]
  return state, jnp.einsum("bhkv,bhk->bhv", state, q * q.shape[-1] ** -0.5)


def _selective_step(
  a: Array, state: Array, x: Array, delta: Array, b: Array, c: Array
) -> tuple[Array, Array]:
  state = jnp.exp(delta[..., None] * a) * state + (delta * x)[..., None] * b[:, None]
  return state, jnp.einsum("bdn,bn->bd", state, c)


def _diagonal_step(state: Array, a: Array, b: Array) -> tuple[Array, Array]:
  state = a * state + b
  return state, state


def linear_step(kind: str, state: Array, *arrays: Array) -> tuple[Array, Array]:
  """A `LinearRecurrence` of that kind on sequences of one step, with no loop."""
  step: Callable[..., tuple[Array, Array]] = _attention_step
  if kind == "diagonal":
    step = _diagonal_step
  elif kind == "selective":
    step, arrays = functools.partial(_selective_step, arrays[2]), arrays[:2] + arrays[3:]
  state, y = step(state, *(array[:, 0] for array in arrays))
  return y[:, None], state


def convolution_step(state: Array, x: Array, weights: Array) -> tuple[Array, Array]:
  window = jnp.concatenate([state, x], 1)
  terms = (window[:, tap, None] * weights[None, tap, None] for tap in range(len(weights)))
  return functools.reduce(jnp.add, terms), window[:, 1:]


def _scan_attention(query: Array, key: Array, value: Array, *gates: Array) -> tuple[Array, Array]:
  state = jnp.zeros((len(key), *key.shape[2:], value.shape[-1]))
  return _scanned(_attention_step, state, query, key, value, *gates)


def _scan_selective(x: Array, delta: Array, a: Array, b: Array, c: Array) -> tuple[Array, Array]:
  state = jnp.zeros((len(x), *a.shape))
  return _scanned(functools.partial(_selective_step, a), state, x, delta, b, c)


def _scan_diagonal(a: Array, b: Array) -> tuple[Array, Array]:
  return _scanned(_diagonal_step, jnp.zeros_like(b[:, 0]), a, b)


def _associative_diagonal(a: Array, b: Array) -> tuple[Array, Array]:
  def compose(earlier: States, later: States) -> States:
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]

  _, y = jax.lax.associative_scan(compose, (a, b), axis=1)
  return y, y[:, -1]


def linear_recurrence(workload: LinearRecurrence) -> list[Contender]:
  """A loop over the steps, and a parallel form: an associative scan, or our own "chunked"."""
  if workload.kind == "diagonal":
    loop, parallel = _scan_diagonal, _associative_diagonal
  else:
    loop = _scan_selective if workload.kind == "selective" else _scan_attention
    parallel = functools.partial(workload.function(), implementation="chunked")
  # The loop's gradient keeps a state for every step, which can take gigabytes.
  too_large = workload.training and workload.state_elements > 2e8
  inputs = workload.inputs()
  return [in_jax(function, *inputs) for function in ([parallel] if too_large else [loop, parallel])]


def dense(workload: Dense) -> list[Contender]:
  """With the matrix stored by inputs, and by outputs."""
  x, matrix, bias = workload.inputs()
  return [
    jitted(lambda x, matrix, bias: x @ matrix + bias, x, matrix, bias),
    jitted(lambda x, matrix, bias: jnp.inner(x, matrix) + bias, x, matrix.T.copy(), bias),
  ]


def cell_loop(workload: CellLoop) -> list[Contender]:
  """With time first, and unrolled or not."""

  def batch_first(results: list[PyTree]) -> list[jax.Array]:
    series, rest = results[:2], results[2:]
    return [array.swapaxes(0, 1) for array in series] + jax.tree.leaves(rest)

  programs = (workload.scan_program(unroll) for unroll in (1, 4))
  return [Contender(jitted(run, *arguments).run, batch_first) for run, arguments in programs]
