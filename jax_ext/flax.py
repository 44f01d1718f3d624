"""Fused attention and recurrent layers for Flax, both Linen and NNX."""

from jax_ext._src.adapters.flax_attention import attention_fn
from jax_ext._src.adapters.flax_recurrent import LinenRNN, NnxRNN, ScannedRNN

__all__ = ["LinenRNN", "NnxRNN", "ScannedRNN", "attention_fn"]
