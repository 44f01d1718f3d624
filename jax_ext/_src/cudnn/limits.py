"""What cuDNN refuses or gets wrong, by compute capability and version, and who says so.

XLA builds cuDNN's attention while it compiles and has no fallback, so all this is decided here.
"""

import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jax_ext._src import compat
from jax_ext._src.fused.operation import OnlyWhenNamed, Refusal
from jax_ext._src.fused.target import Target


class Attention(NamedTuple):
  """A call as cuDNN would get it."""

  batch: int = 1
  heads: int = 1
  queries: int = 2
  width: int = 64
  value_width: int = 64
  training: bool = False
  window: bool = False
  bias: bool = False
  bias_gradient: bool = False
  score_mod: bool = False

  @property
  def widest(self) -> int:
    return max(self.width, self.value_width)

  @property
  def trains_wide(self) -> bool:
    return self.training and self.widest > 128


class Recurrent(NamedTuple):
  steps: int
  units: int
  projection: int
  dtype: str


class Limit(NamedTuple):
  call: type
  breaks: Callable[[Any], bool]
  reason: str  # With the call's fields in braces.
  source: str
  # Where it holds: from the first up to, but not including, the second.
  capabilities: tuple[float, float] = (0, math.inf)
  versions: tuple[float, float] = (0, math.inf)
  # `OnlyWhenNamed` is for a fault that others report, in a call that stock JAX would still make.
  kind: type[Refusal] = Refusal


def is_deterministic() -> bool:
  flag = r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=(true|1))?(\s|$)"
  return bool(re.search(flag, os.environ.get("XLA_FLAGS", ""), re.IGNORECASE))


def _always(_: Any) -> bool:
  return True


_FORWARD = "cudnn-frontend 1.35, sdpa_support_surface.h"
_BACKWARD = "cudnn-frontend 1.35, scaled_dot_product_flash_attention.h"
_JAX = "jax 0.12.2, fused_attention_stablehlo.py"
_PYTORCH = "PyTorch, sdp_utils.cpp"
_ENGINE = "TransformerEngine, fused_attn.cpp"
_DESCRIPTORS = "cuDNN 9.29's own checks of its descriptors"
_WIDTHS = "the widths are {width} and {value_width}, and "

LIMITS = (
  Limit(Attention, _always, "it needs compute capability 8.0 or later", _PYTORCH, (0, 8)),
  Limit(Attention, _always, "it has known faults", _FORWARD, versions=(91000, 91002)),
  Limit(
    Attention, _always, "it has known faults", _FORWARD, versions=(91400, 91401), kind=OnlyWhenNamed
  ),
  Limit(Attention, _always, "this GPU needs cuDNN 9.11", _JAX, (10.3, 10.4), (0, 91100)),
  Limit(
    Attention, _always, "this GPU needs cuDNN 9.18.1", _ENGINE, (12, 13), (0, 91801), OnlyWhenNamed
  ),
  Limit(
    Attention,
    lambda x: max(x.batch, x.heads) > 65_535,
    "it takes a batch and heads of up to 65,535, and these are {batch:,} and {heads:,}",
    _PYTORCH,
  ),
  Limit(Attention, lambda x: x.widest > 128, _WIDTHS + "it takes up to 128", _JAX, (0, 9)),
  Limit(Attention, lambda x: x.widest > 256, _WIDTHS + "it takes up to 256", _JAX),
  Limit(
    Attention,
    lambda x: x.widest > 128,
    _WIDTHS + "PyTorch takes up to 128",
    _PYTORCH,
    (11, math.inf),
    kind=OnlyWhenNamed,
  ),
  Limit(
    Attention,
    lambda x: x.widest > 128 and x.queries == 1,
    _WIDTHS + "it decodes up to 128",
    _FORWARD,
    (10, 11),
    (0, 91000),
  ),
  Limit(
    Attention, lambda x: x.trains_wide, _WIDTHS + "it trains up to 128", _BACKWARD, (11, math.inf)
  ),
  Limit(
    Attention,
    lambda x: x.trains_wide,
    _WIDTHS + "it trains up to 128",
    _BACKWARD,
    (10, 11),
    (0, 91100),
  ),
  Limit(
    Attention,
    lambda x: x.trains_wide and (x.width, x.value_width) not in ((192, 128), (256, 256)),
    _WIDTHS + "above 128 it trains only 192 and 128, or 256 and 256",
    _BACKWARD,
    (10, 11),
  ),
  Limit(
    Attention,
    lambda x: x.training and x.width == 256,
    "training at a width of 256 needs cuDNN 9.23",
    _BACKWARD,
    (10, 11),
    (0, 92300),
  ),
  Limit(
    Attention,
    lambda x: x.training and x.width == 256 and x.bias,
    "it does not train at a width of 256 with a bias or mask",
    _ENGINE,
    (10, 11),
    kind=OnlyWhenNamed,
  ),
  Limit(
    Attention,
    lambda x: x.training and is_deterministic(),
    "deterministic training needs cuDNN 9.18",
    _BACKWARD,
    (10, 11),
    (0, 91800),
  ),
  Limit(
    Attention,
    lambda x: x.bias_gradient and (is_deterministic() or x.width == 256),
    "a bias has no gradient at a width of 256, nor a deterministic one",
    _BACKWARD,
    (10, 11),
  ),
  Limit(
    Attention,
    lambda x: x.training and is_deterministic(),
    "it has no deterministic training",
    _ENGINE,
    (12, 13),
    kind=OnlyWhenNamed,
  ),
  Limit(
    Attention,
    lambda x: x.window and x.bias,
    "a window with a bias or mask needs cuDNN 9.10.2",
    _FORWARD,
    versions=(0, 91002),
  ),
  Limit(
    Attention,
    lambda x: x.bias_gradient,
    "the gradient of a bias needs cuDNN 9.5",
    _BACKWARD,
    versions=(0, 90500),
  ),
  Limit(
    Attention,
    lambda x: x.score_mod,
    "logits_soft_cap and alibi_slopes need compute capability 9.0",
    _JAX,
    (0, 9),
  ),
  Limit(
    Attention,
    lambda x: x.score_mod,
    "logits_soft_cap and alibi_slopes need cuDNN 9.13",
    _JAX,
    versions=(0, 91300),
  ),
  Limit(
    Attention,
    lambda x: x.width != x.value_width,
    "two widths need compute capability 9.0",
    _JAX,
    (0, 9),
  ),
  Limit(
    Attention,
    lambda x: x.width != x.value_width,
    "two widths need cuDNN 9.10",
    _JAX,
    versions=(0, 91000),
  ),
  Limit(
    Recurrent,
    lambda x: x.steps > 65_535,
    "it takes at most 65,535 steps, and x has {steps:,}",
    _DESCRIPTORS,
  ),
  Limit(
    Recurrent,
    lambda x: x.projection >= x.units,
    "it takes a proj_size below the {units} units, not {projection}",
    _DESCRIPTORS,
  ),
  Limit(
    Recurrent,
    lambda x: x.dtype == "bfloat16",
    "bfloat16 needs cuDNN 9.13",
    "PyTorch, CUDAHooks.cpp",
    versions=(0, 91300),
  ),
  Limit(
    Recurrent,
    lambda x: x.dtype == "bfloat16",
    "bfloat16 needs compute capability 8.0",
    "PyTorch, CUDAHooks.cpp",
    (0, 8),
  ),
)


def refusals(call: Attention | Recurrent, target: Target) -> Iterator[Refusal]:
  """Where cuDNN is not installed, the program is taken to be for its latest version."""
  version = compat.cudnn_version()
  for limit in LIMITS:
    (first, end), (oldest, fixed) = limit.capabilities, limit.versions
    holds = first <= target.capability < end and oldest <= (version or 2**31) < fixed
    if holds and isinstance(call, limit.call) and limit.breaks(call):
      here = f"compute capability {target.capability}" + f", cuDNN {version}" * bool(version)
      yield limit.kind(f"{limit.reason.format(**call._asdict())} ({here})")
