"""Neural network functions, as in `jax.nn`."""

from jax_ext._src.attention.api import dot_product_attention as dot_product_attention
