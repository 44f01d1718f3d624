"""XLA's custom calls to cuDNN's fused attention. They lower with no NVIDIA package."""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._src.operation import Arrays

# Of each product: the contracted axes, and the batch axes of the left operand.
_ROWS_BY_ROWS, _PAIRS_BY_KEYS, _PAIRS_BY_QUERIES = (3, 3, [0, 2]), (3, 1, [0, 1]), (2, 1, [0, 1])
_FORWARD_PRODUCTS = {"bmm1": _ROWS_BY_ROWS, "bmm2": _PAIRS_BY_KEYS}
_BACKWARD_PRODUCTS = {
  "bmm1_grad_gemm1": _PAIRS_BY_QUERIES,
  "bmm1_grad_gemm2": _PAIRS_BY_KEYS,
  "bmm2_grad_gemm1": _PAIRS_BY_QUERIES,
  "bmm2_grad_gemm2": _ROWS_BY_ROWS,
}
_SWAP = (0, 2, 1, 3)


@dataclasses.dataclass(frozen=True)
class Fmha:
  """Query, key and value are `(B, length, heads, width)`, and a log-sum-exp is `(B, N, T)`."""

  operands: Arrays  # query, key, value and perhaps bias, of one 16-bit type.
  lengths: tuple[jax.Array, ...]  # Of the queries and the keys, or neither.
  scale: float
  causal: bool
  left_window: int | None

  def forward(self, with_log_sum_exp: bool) -> list[jax.Array]:
    query, key, value, *bias = self._in_order()
    batch, queries, heads, _ = query.shape
    statistics = [jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32)] * with_log_sum_exp
    return self._call("", _FORWARD_PRODUCTS, [query, key, value, *bias], [query], statistics)

  def backward(
    self, output: jax.Array, log_sum_exp: jax.Array, d_output: jax.Array, with_bias_gradient: bool
  ) -> Arrays:
    query, key, value, *bias = self._in_order()
    arguments = [query, key, value, log_sum_exp, d_output, *bias, output]
    d_bias = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in bias if with_bias_gradient]
    results = self._call("Backward", _BACKWARD_PRODUCTS, arguments, [query, key, value], d_bias)
    return dict(zip(("query", "key", "value", "bias"), results, strict=False))

  def _in_order(self) -> list[jax.Array]:
    return [self.operands[n] for n in ("query", "key", "value", "bias") if n in self.operands]

  def _call(
    self,
    suffix: str,
    products: dict[str, Any],
    arguments: list[jax.Array],
    by_head: list[jax.Array],
    others: list[jax.ShapeDtypeStruct],
  ) -> list[jax.Array]:
    """Results like `by_head` are declared with heads first, in a layout that undoes that."""
    declared = [jax.ShapeDtypeStruct([x.shape[i] for i in _SWAP], x.dtype) for x in by_head]
    workspace = jax.ShapeDtypeStruct((0,), jnp.uint8)  # XLA gives it a size.
    *results, _ = jax.ffi.ffi_call(
      "__cudnn$fmha" + "ScaleBias" * ("bias" in self.operands) + "Softmax" + suffix,
      [*declared, *others, workspace],
      output_layouts=[*[_SWAP] * len(declared), *[None] * (len(others) + 1)],
      custom_call_api_version=2,
      legacy_backend_config=self._configuration(products),
    )(*arguments, *self.lengths)
    return [x.transpose(_SWAP) for x in results[: len(declared)]] + results[len(declared) :]

  def _configuration(self, products: dict[str, Any]) -> str:
    """XLA promises nothing of these fields and fails on unknown ones, so there are few."""
    query, key = self.operands["query"], self.operands["key"]
    masks = ["PADDING"] * bool(self.lengths) + ["CAUSAL"] * self.causal
    fields = {
      "fmha_scale": self.scale,
      "mask_type": "_".join(masks) or "NO_MASK",
      "sliding_window_length": 0 if self.left_window is None else self.left_window + 1,
      "max_seg_per_batch": 1,
      "is_flash_attention": True,
      "intermediate_tensor_shape": {
        "element_type": "BF16" if query.dtype == jnp.bfloat16 else "F16",
        "dimensions": [query.shape[0], query.shape[2], query.shape[1], key.shape[1]],
        "is_dynamic_dimension": [False] * 4,
        "layout": {"minor_to_major": [3, 2, 1, 0]},
      },
    }
    for name, (left, right, left_batch) in products.items():
      fields[f"{name}_dot_dimension_numbers"] = {
        "lhs_contracting_dimensions": [left],
        "rhs_contracting_dimensions": [right],
        "lhs_batch_dimensions": left_batch,
        "rhs_batch_dimensions": [0, 2],
      }
    return json.dumps({"cudnn_fmha_backend_config": fields})
