"""``jax_ext.initializers``, where ``jax.nn`` has it."""

from jax_ext.initializers import *  # noqa: F403

# Out of sight of type checkers, which would take a computed list for an empty one.
globals()["__all__"] = [name for name in dir() if not name.startswith("_")]
