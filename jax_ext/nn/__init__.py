"""Neural network functions: everything in `jax.nn`, under the same names."""

from jax.nn import (
  get_scaled_dot_general_config,
  scaled_dot_general,
  scaled_matmul,
)

from jax_ext._src.activations.api import (
  celu,
  elu,
  gelu,
  glu,
  hard_sigmoid,
  hard_silu,
  hard_tanh,
  identity,
  leaky_relu,
  log1mexp,
  log_sigmoid,
  mish,
  relu,
  relu6,
  selu,
  sigmoid,
  silu,
  soft_sign,
  softplus,
  sparse_plus,
  sparse_sigmoid,
  squareplus,
  tanh,
)
from jax_ext._src.attention.api import (
  dot_product_attention,
)
from jax_ext._src.attention.merge import merge_attention
from jax_ext._src.attention.paged import paged_attention
from jax_ext._src.attention.ring import ring_attention
from jax_ext._src.one_hot import (
  one_hot,
)
from jax_ext._src.reductions import (
  log_softmax,
  logmeanexp,
  logsumexp,
  softmax,
)
from jax_ext._src.standardize import (
  standardize,
)
from jax_ext.nn import (
  initializers,
)

hard_swish = hard_silu
swish = silu

__all__ = [
  "celu",
  "dot_product_attention",
  "elu",
  "gelu",
  "get_scaled_dot_general_config",
  "glu",
  "hard_sigmoid",
  "hard_silu",
  "hard_swish",
  "hard_tanh",
  "identity",
  "initializers",
  "leaky_relu",
  "log1mexp",
  "log_sigmoid",
  "log_softmax",
  "logmeanexp",
  "logsumexp",
  "merge_attention",
  "mish",
  "one_hot",
  "paged_attention",
  "relu",
  "relu6",
  "ring_attention",
  "scaled_dot_general",
  "scaled_matmul",
  "selu",
  "sigmoid",
  "silu",
  "soft_sign",
  "softmax",
  "softplus",
  "sparse_plus",
  "sparse_sigmoid",
  "squareplus",
  "standardize",
  "swish",
  "tanh",
]
