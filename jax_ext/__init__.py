"""`jax.nn` with fused kernels and right answers at the edges."""

from jax_ext import initializers as initializers
from jax_ext import nn as nn
from jax_ext import rnn as rnn
from jax_ext.version import __version__ as __version__
