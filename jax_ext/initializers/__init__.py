"""Weight initializers: everything in `jax.nn.initializers`, under the same names."""

from jax_ext._src.initializers.base import (
  Initializer,
  constant,
  ones,
  zeros,
)
from jax_ext._src.initializers.distributions import (
  normal,
  truncated_normal,
  uniform,
)
from jax_ext._src.initializers.orthogonal import (
  delta_orthogonal,
  orthogonal,
)
from jax_ext._src.initializers.scaling import (
  glorot_normal,
  glorot_uniform,
  he_normal,
  he_uniform,
  lecun_normal,
  lecun_uniform,
  variance_scaling,
)

kaiming_normal = he_normal
kaiming_uniform = he_uniform
xavier_normal = glorot_normal
xavier_uniform = glorot_uniform

__all__ = [
  "Initializer",
  "constant",
  "delta_orthogonal",
  "glorot_normal",
  "glorot_uniform",
  "he_normal",
  "he_uniform",
  "kaiming_normal",
  "kaiming_uniform",
  "lecun_normal",
  "lecun_uniform",
  "normal",
  "ones",
  "orthogonal",
  "truncated_normal",
  "uniform",
  "variance_scaling",
  "xavier_normal",
  "xavier_uniform",
  "zeros",
]
