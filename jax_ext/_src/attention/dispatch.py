"""Checks attention's options and runs the call. Every public form comes through here."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._src import checks, fused
from jax_ext._src.attention import arguments
from jax_ext._src.attention.operation import Attention
from jax_ext._src.operation import Arrays
from jax_ext._src.precision import in_force, is_coarse


def attend_to_arrays(query: Any, key: Any, value: Any, **options: Any) -> Any:
  operands = arguments.heads(query, key, value)
  checker = arguments.Checker(operands["query"], operands["key"].shape[-3])
  return attend(checker, operands, unbatched=np.ndim(query) == 3, **options)


def attend(
  checker: arguments.Checker,
  operands: Arrays,
  *,
  unbatched: bool = False,
  page_size: int | None = None,
  precision: Any = None,
  shared_dropout: bool = False,  # Whether all examples and heads drop the same pairs.
  **options: Any,
) -> Any:
  """`options` are the keyword arguments of `dot_product_attention`. One left out is None."""
  given = {name: value for name, value in options.items() if value is not None}
  for argument, (operand, check) in {
    "bias": ("bias", lambda _, x: checker.bias(x)),
    "mask": ("mask", lambda _, x: checker.mask(x)),
    "query_offset": ("query_offsets", lambda _, x: checker.offsets(x)),
    "query_seq_lengths": (
      "query_lengths",
      functools.partial(checker.lengths, limit=checker.queries),
    ),
    "key_value_seq_lengths": (
      "key_lengths",
      functools.partial(checker.lengths, limit=checker.keys),
    ),
    "key_value_starts": ("key_starts", functools.partial(checker.lengths, limit=checker.keys)),
    "alibi_slopes": ("slopes", checker.per_head),
    "sinks": ("sinks", checker.per_head),
  }.items():
    if argument in given:
      operands[operand] = check(argument, given[argument])  # type: ignore[operator]
  if {"query_segment_ids", "key_value_segment_ids"} & given.keys():
    operands |= checker.segments(given.get("query_segment_ids"), given.get("key_value_segment_ids"))

  window, traced_window = checker.window(given.get("local_window_size"))
  if checks.flag("is_causal", given.get("is_causal")):
    window["right_window"] = 0
  cap = checker.soft_cap(given["logits_soft_cap"]) if "logits_soft_cap" in given else None
  scale, traced_scale = checker.scale(given.get("scale"), capped=cap is not None)
  rate = checks.dropout("dropout_rate", given.get("dropout_rate", 0), given.get("dropout_key"))
  problem = Attention(
    **scale,
    **window,
    soft_cap=cap,
    dropout_rate=rate,
    page_size=page_size,
    return_residual=checks.flag("return_residual", given.get("return_residual")),
    precision=checks.precision(precision),
    is_coarse=is_coarse(in_force(precision)),
    implementation=Attention.named(given.get("implementation")),
  )
  key = checks.random_key("dropout_key", given["dropout_key"]) if rate else None
  return _dot_product_attention(
    problem, unbatched, shared_dropout, operands | traced_window, traced_scale, key
  )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _dot_product_attention(
  problem: Attention,
  unbatched: bool,
  shared_dropout: bool,
  operands: Arrays,
  traced_scale: jax.Array | None,
  dropout_key: jax.Array | None,
) -> Any:
  query, operands = operands["query"], dict(operands)
  if traced_scale is not None:
    operands["query"] = query.astype(traced_scale.dtype) * traced_scale
  if dropout_key is not None:
    seeds = (*query.shape[:-3], query.shape[-2], 2)
    drawn = jax.random.bits(dropout_key, (2,) if shared_dropout else seeds, "uint32")
    operands["dropout_seeds"] = jnp.broadcast_to(drawn, seeds)
  results = (fused.run if problem.page_size is None else _run_paged)(problem, operands)
  if unbatched:
    results = {name: result[0] for name, result in results.items()}
  output = results["output"].astype(query.dtype)
  return (output, results["log_sum_exp"]) if problem.return_residual else output


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run_paged(problem: Attention, operands: Arrays) -> Arrays:
  pools = {name: jax.lax.collapse(operands[name], 0, 2)[None] for name in ("key", "value")}
  return fused.run(problem, operands | pools)


@_run_paged.defjvp
def _refuse_derivative(*_: Any) -> Any:
  raise NotImplementedError("paged_attention has no derivative; train with dot_product_attention")
