"""Fused attention and recurrent layers for Equinox."""

from jax_ext._src.adapters.equinox import RNN, MultiheadAttention

__all__ = ["MultiheadAttention", "RNN"]
