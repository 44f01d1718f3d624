"""`jax_ext.initializers`, where `jax.nn` has it."""

from jax_ext.initializers import *  # noqa: F403
from jax_ext.initializers import __all__ as __all__
