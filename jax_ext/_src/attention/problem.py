"""The settings and arrays of one attention call, as every back end receives them."""

import dataclasses
from typing import Any

# Each array's axes after the batch axes, of which all have the same number:
#   t queries, s keys, n query heads, k key heads, h and v widths, and others that stay whole.
# Only the first three operands are always there. An axis of size 1 broadcasts in `bias` and `mask`,
# and a batch axis of size 1 broadcasts everywhere.
AXES = {
  "query": "tnh",
  "key": "skh",
  "value": "skv",
  "bias": "nts",
  "mask": "nts",
  # int32, with any values. The windows here are those that are traced.
  "query_lengths": "",
  "key_lengths": "",
  "key_starts": "",
  "left_windows": "",
  "right_windows": "",
  "query_segments": "t",
  "key_segments": "s",
  "query_offsets": "",  # int32, within MAX_OFFSET of 0.
  "page_table": "p",  # int32. With it, `key` and `value` are pools, a page after another.
  "slopes": "n",
  "sinks": "n",
  "dropout_seeds": "nw",  # Two uint32 words.
  # Outputs.
  "output": "tnv",
  "log_sum_exp": "tn",
  # Saved for the backward pass. The sum is 0 for a row that sees no key.
  "row_max": "tn",
  "row_sum": "tn",
}
MAX_OFFSET = 2**30


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
  """Everything about a call but its arrays."""

  # The caller's scale is `scale * gain`. The gain is a power of two that multiplies only
  # differences of logits, so that a huge scale cannot overflow the logits themselves.
  scale: float
  gain: float
  # How many keys a query sees on each side of its own position; None for all. Causal is 0 right.
  left_window: int | None
  right_window: int | None
  soft_cap: float | None
  dropout_rate: float
  page_size: int | None
  return_residual: bool
  precision: Any  # Of the products in plain JAX. The CPU kernels always have full precision.
  is_coarse: bool  # Whether that, or JAX's default for it, lets products round their inputs.
  implementation: str | None
