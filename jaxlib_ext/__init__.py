"""The native kernels of jax_ext. Use them through `jax_ext`; nothing here is public."""

import pkgutil

# Python started in a checkout finds this folder first. Look in an installed copy too, for the
# compiled modules that a checkout lacks until it is built.
__path__ = pkgutil.extend_path(__path__, __name__)
