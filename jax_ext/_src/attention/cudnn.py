"""Attention on cuDNN's fused kernels."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._src import compat, vendor
from jax_ext._src.attention import staging
from jax_ext._src.attention.fmha import Fmha
from jax_ext._src.attention.folding import Folding
from jax_ext._src.attention.problem import Problem
from jax_ext._src.operation import Arrays, Shapes, default_platform

# cuDNN goes wrong with a bias that is more negative.
_HIDDEN_BIAS = {"bfloat16": -(2.0**41), "float16": -(2.0**15)}
_LARGEST_SCALE = 2.0**10  # Beyond it, ordinary logits would outweigh that bias.
_FAULTY_VERSIONS = 91000, 91001, 91400  # Their attention is reported to give wrong numbers.
_SMALL_BIAS = 2**24  # Elements.


def _compute_capability() -> float:
  """Of the oldest GPU here. A program for another machine is taken to be for a recent one."""
  if default_platform() != "cuda":
    return math.inf
  return min(float(device.compute_capability) for device in jax.local_devices())


def _band(problem: Problem, operands: Shapes | Arrays) -> tuple[bool, int | None]:
  """As much of the band as cuDNN applies by itself: whether it is causal, and a left window."""
  left, right = staging.band(problem, operands)
  has_window = right == 0 and operands["query"].shape[-3] <= operands["key"].shape[-3]
  return right == 0, left if has_window else None


def _needs_bias(problem: Problem, operands: Shapes | Arrays) -> bool:
  causal, left = _band(problem, operands)
  return (
    not operands.keys() <= staging.BAND_OPERANDS
    or staging.band(problem, operands) != (left, 0 if causal else None)
    # There is no backward pass for a single pair, and only a bias can hide the padding.
    or operands["query"].shape[-3] == operands["key"].shape[-3] == 1
  )


def _stage(problem: Problem, dtype: Any, operands: Arrays) -> tuple[Arrays, staging.Rows]:
  biased = _needs_bias(problem, operands)
  staged, rows = staging.stage(
    problem,
    operands,
    multiple=2 if biased else 1,  # Some versions take a bias only at even lengths.
    hidden_bias=_HIDDEN_BIAS[str(dtype)] if biased else None,
  )
  if problem.scale <= 0:  # cuDNN may take a row's maximum before it scales.
    staged["query"] *= -1 if problem.scale < 0 else 0
  width = max(staged["key"].shape[-1], staged["value"].shape[-1])  # Only recent GPUs take two.
  for name in ("query", "key", "value"):
    staged[name] = staging.padded(staged[name], (None, None, None, width))
  return {name: array.astype(dtype) for name, array in staged.items()}, rows


def _bias_size(problem: Problem, operands: Shapes) -> int:
  def bias(operands: Arrays) -> jax.Array:
    return _stage(problem, operands["query"].dtype, Folding.of(operands).fold(operands))[0]["bias"]

  return jax.eval_shape(bias, operands).size if _needs_bias(problem, operands) else 0


def _kernel(problem: Problem, operands: Arrays, staged: Arrays, rows: staging.Rows) -> Fmha:
  # A length of 0 is not safe. The first query and key are zeros then, and so is their cotangent.
  lengths = tuple(jnp.maximum(end, 1) for end in rows.ends or ())
  return Fmha(staged, lengths, abs(problem.scale * problem.gain) or 1.0, *_band(problem, operands))


class Cudnn(vendor.VendorBackend):
  name = "cudnn"
  platform = "cuda"
  types = tuple(_HIDDEN_BIAS)

  def why_unsupported(self, operation: Problem, operands: Shapes) -> str | None:
    reason = staging.why_never(operation, operands)
    if reason := reason or self.why_not_type("query", operands["query"].dtype):
      return reason
    if operation.soft_cap is not None or "sinks" in operands:
      return "it has neither logits_soft_cap nor sinks"
    if (scale := abs(operation.scale * operation.gain)) > _LARGEST_SCALE:
      return f"it takes a scale of at most {_LARGEST_SCALE:g} in size, and this is {scale:g}"
    if (capability := _compute_capability()) < 8:
      return f"it needs a GPU of compute capability 8.0 or later, and this is {capability}"
    widest = 256 if capability >= 9 else 128
    for name in ("query", "value"):
      if (width := operands[name].shape[-1]) % 8 or width > widest:
        return f"{name} has width {width}, and it takes multiples of 8 up to {widest}"
    return None

  def why_not_by_default(self, operation: Problem, operands: Shapes) -> str | None:
    dtype = operands["query"].dtype
    if not operation.is_coarse:
      return f"it rounds the weights to {dtype}, which the precision in force forbids"
    if "bias" in operands and operands["bias"].dtype != dtype:
      return f"it would round the bias to {dtype}"
    if _bias_size(operation, operands) > _SMALL_BIAS + sum(x.size for x in operands.values()):
      return "it needs these options as a bias, which would be larger than the inputs"
    if default_platform() == "cuda" and (version := compat.cudnn_version()) in _FAULTY_VERSIONS:
      return f"cuDNN {version} has known faults"
    return None

  def scratch_bytes(self, operation: Problem, operands: Shapes, backward: bool) -> int:
    return 2 * _bias_size(operation, operands) + 4 * operands["query"].size * backward

  def keeps(self, operation: Any, operands: Shapes) -> Shapes:
    return {
      "output": operation.outputs(operands)["output"],
      "row_max": operation.saved(operands)["row_max"],  # cuDNN's log-sum-exp.
    }

  def compute(self, operation: Problem, operands: Arrays, results: Shapes) -> Arrays:
    folding, queries = Folding.of(operands), operands["query"].shape[-3]
    staged, rows = _stage(operation, operands["query"].dtype, folding.fold(operands))
    kernel = _kernel(operation, operands, staged, rows)
    output, *statistics = kernel.forward(bool(results.keys() & {"row_max", "log_sum_exp"}))
    found = {"output": staging.kept(rows.queries, output)[..., : operands["value"].shape[-1]]}
    if statistics:
      found["row_max"] = own = statistics[0].swapaxes(1, 2)
      whole = own if rows.shift is None else own + rows.shift
      live = True if rows.queries is None else rows.queries[..., 0]
      found["log_sum_exp"] = jnp.where(live, whole, -jnp.inf)
    return {name: folding.unfold(array[:, :queries]) for name, array in found.items()}

  def backward(self, operation: Problem, arrays: Arrays, results: Shapes) -> Arrays:
    folding, dtype = Folding.of({**arrays, **results}), arrays["query"].dtype
    staged, rows, gradients = staging.linearized(
      lambda operands: _stage(operation, dtype, folding.fold(operands)), arrays, results
    )
    kernel, query = _kernel(operation, arrays, staged, rows), staged["query"]

    def per_query(name: str, width: int, dtype: Any) -> jax.Array:
      array = folding.fold({name: arrays[name]})[name]
      array = staging.padded(array.reshape(*array.shape[:3], -1), (*query.shape[:3], width))
      return staging.kept(rows.queries, array).astype(dtype)

    log_sum_exp = per_query("row_max", 1, jnp.float32)[..., 0].swapaxes(1, 2)
    to_bias, width, terms = "d_bias" in results, query.shape[-1], []
    if "d_output" in arrays:
      output, d_output = (per_query(name, width, dtype) for name in ("output", "d_output"))
      terms.append(kernel.backward(output, log_sum_exp, d_output, to_bias))
    if "d_log_sum_exp" in arrays:
      # A logit's share of that cotangent is its weight, and cuDNN has no input for it. It comes
      # out of a second pass whose values are ones and whose output is said to be zeros.
      ones = dataclasses.replace(
        kernel, operands=staged | {"value": jnp.ones_like(staged["value"])}
      )
      cotangent = per_query("d_log_sum_exp", width, dtype)
      terms.append(ones.backward(jnp.zeros_like(query), log_sum_exp, cotangent, to_bias))
      del terms[-1]["value"]
    return gradients(
      {
        name: sum((term[name] for term in terms if name in term), jnp.zeros_like(array))
        for name, array in staged.items()
      }
    )
