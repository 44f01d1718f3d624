"""The recurrent layers in plain JAX. They define what back ends must give."""

import jax
import jax.numpy as jnp

from jax_ext._src.operation import Arrays
from jax_ext._src.promotion import compute_type
from jax_ext._src.recurrent import cells, scan
from jax_ext._src.recurrent.problem import Problem


def recur(problem: Problem, operands: Arrays) -> Arrays:
  cell, layout, dtype = problem.cell, problem.layout, compute_type(problem.dtype)
  x, lengths = operands["x"].astype(dtype), operands.get("lengths")
  parameters = layout.unpack(operands["weights"].astype(dtype))
  batch, steps, _ = x.shape
  if lengths is not None:  # The weights' gradient would take in NaN from the padding.
    x = scan.select_rows(scan.valid_steps(lengths, steps), x)

  def product(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    return jnp.einsum("...i,oi->...o", rows, matrix, precision=problem.precision)

  def step(recurrence: cells.Recurrence, state: cells.State, inputs: jax.Array) -> tuple:
    state = cell.step(recurrence, state, inputs)
    return state, state[0]

  def initial(state: str, index: int) -> jax.Array:
    if f"{state}_0" in operands:
      return operands[f"{state}_0"][index].astype(dtype)
    return jnp.zeros(layout.state_shape(state, batch)[1:], dtype)

  def bias(kind: str, index: int) -> jax.Array:
    return (
      parameters[kind][index] if layout.bias else jnp.zeros(cell.gates * layout.hidden_size, dtype)
    )

  finals = []
  for layer in range(layout.num_layers):
    outputs = []
    for direction in range(layout.directions):
      index = layer * layout.directions + direction
      output, final = scan.scan_cell(
        step,
        cells.Recurrence(
          parameters["W_hh"][index], bias("b_hh", index), parameters["W_hr"].get(index), product
        ),
        tuple(initial(state, index) for state in cell.states),
        product(x, parameters["W_ih"][index]) + bias("b_ih", index)[None, None],
        lengths,
        resets=operands.get("resets"),
        reverse=problem.reverse != (direction == 1),
      )
      outputs.append(output)
      finals.append(final)
    x = jnp.concatenate(outputs, -1)
  states = {
    f"{state}_n": jnp.stack([final[i] for final in finals]) for i, state in enumerate(cell.states)
  }
  return {name: array.astype(problem.dtype) for name, array in {"y": x, **states}.items()}
