"""The recurrent layers in plain JAX. They define what back ends must give."""

import jax
import jax.numpy as jnp

from jax_ext._src.fused.operation import Arrays
from jax_ext._src.nn.promotion import compute_type
from jax_ext._src.recurrent import cells, scan
from jax_ext._src.recurrent.problem import Problem

# Over this many steps, one product for all the gates repays the copy that joins their blocks.
_STEPS_TO_JOIN = 32


def run_stack(problem: Problem, operands: Arrays) -> Arrays:
  cell, layout, dtype = problem.cell, problem.layout, compute_type(problem.dtype)
  weights = problem.weights(operands).unprepared(dtype)
  batch, steps, _ = operands["x"].shape
  x, lengths = operands["x"].astype(dtype).swapaxes(0, 1), operands.get("lengths")
  weights = weights.named(dtype)
  valid = None if lengths is None else scan.valid_steps(lengths, steps).T
  resets = operands["resets"].T if "resets" in operands else None
  if valid is not None:  # The weights' gradient would take in NaN from the padding.
    x = scan.select_rows(valid, x)

  def blocks(kind: str, index: int) -> list[jax.Array]:
    return [block.astype(dtype) for block in weights.blocks(kind, index)]

  def dense(kind: str, index: int, bias: jax.Array | None = None) -> cells.Dense:
    # XLA cancels this transpose with the adapter's, as long as no loop lies between them.
    own = [block.T if weights.transposed else block for block in blocks(kind, index)]
    product = cells.Dense(own, bias, weights.transposed, problem.precision, problem.run_length)
    return product if isinstance(steps, int) and steps < _STEPS_TO_JOIN else product.joined()

  def initial(state: str, index: int) -> jax.Array:
    if f"{state}_0" in operands:
      return operands[f"{state}_0"][index].astype(dtype)
    return jnp.zeros(layout.state_shape(state, batch)[1:], dtype)

  def run_direction(x: jax.Array, index: int, reverse: bool) -> tuple[jax.Array, cells.State]:
    b_ih = b_hh = None
    if layout.bias:
      (b_ih,), (b_hh,) = blocks("b_ih", index), blocks("b_hh", index)
      if not cell.splits_last_gate:  # No gate scales b_hh, so it can join the input's term.
        b_ih, b_hh = b_ih + b_hh, None
    input_term = dense("W_ih", index, b_ih)
    projection = dense("W_hr", index) if layout.proj_size else None
    recurrent_weights = cells.RecurrentWeights(dense("W_hh", index, b_hh), projection)

    def step(state: cells.State, inputs: jax.Array) -> tuple[cells.State, jax.Array]:
      state = cell.step(recurrent_weights, state, input_term(inputs) if steps == 1 else inputs)
      return state, state[0]

    given = tuple(initial(state, index) for state in cell.states)
    # An empty sequence only hands its state on, which may hold NaN.
    state = given if lengths is None else scan.select_rows(lengths > 0, given)
    inputs, loop = (x, scan.once) if steps == 1 else (input_term(x), jax.lax.scan)
    output, state = scan.along_time(step, state, inputs, valid, resets, reverse, scan=loop)
    if lengths is not None:
      state = scan.select_rows(lengths > 0, state, given)
    return output, state

  finals = []
  for layer in range(layout.num_layers):
    outputs = []
    for direction in range(layout.directions):
      reverse = problem.reverse != (direction == 1)
      output, final = run_direction(x, layer * layout.directions + direction, reverse)
      outputs.append(output)
      finals.append(final)
    x = jnp.concatenate(outputs, -1)
  results = {"y": x.swapaxes(0, 1).astype(problem.dtype)}
  for i, state in enumerate(cell.states):
    results[f"{state}_n"] = jnp.stack([final[i] for final in finals]).astype(problem.state_dtype)
  return results
