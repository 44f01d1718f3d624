"""The settings of one attention call, as every back end receives them."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
  """Everything about a call but its arrays.

  The arrays go by these names. All have the same number of batch axes, shown as `...`:

  | name | shape | |
  |---|---|---|
  | `query` | `(..., T, N, H)` | |
  | `key`, `value` | `(..., S, K, H)`, `(..., S, K, V)` | |
  | `bias`, `mask` | broadcast to `(..., N, T, S)` | optional |
  | `query_lengths`, `key_lengths` | `(...)`, int32 | optional; any values |
  | `left_windows`, `right_windows` | `(...)`, int32 | optional; windows that are traced |
  | `output` | `(..., T, N, V)` | |
  | `log_sum_exp` | `(..., T, N)` | with `return_residual` |
  """

  # The caller's scale is `scale * gain`. The gain is a power of two that multiplies only
  # differences of logits, so that a huge scale cannot overflow the logits themselves.
  scale: float
  gain: float
  # How many keys a query sees on each side of its own position; None for all. Causal is 0 right.
  left_window: int | None
  right_window: int | None
  return_residual: bool
  implementation: str | None
