"""Neural network functions: everything in ``jax.nn``, under the same names."""

from jax_ext._src import public as _public
from jax_ext._src.attention.api import dot_product_attention as dot_product_attention
from jax_ext._src.attention.buckets import t5_relative_bias as t5_relative_bias
from jax_ext._src.attention.merge import merge_attention as merge_attention
from jax_ext._src.attention.paged import paged_attention as paged_attention
from jax_ext._src.attention.ring import ring_attention as ring_attention
from jax_ext._src.dense.api import linear as linear
from jax_ext._src.dense.weights import PreparedWeights as PreparedWeights
from jax_ext._src.dense.weights import QuantizedWeights as QuantizedWeights
from jax_ext._src.dense.weights import prepare_quantized as prepare_quantized
from jax_ext._src.dense.weights import prepare_weights as prepare_weights
from jax_ext._src.kv_cache.api import update_cache as update_cache
from jax_ext._src.kv_cache.api import update_pages as update_pages
from jax_ext._src.linear_recurrence.api import linear_attention as linear_attention
from jax_ext._src.nn.activations.api import celu as celu
from jax_ext._src.nn.activations.api import elu as elu
from jax_ext._src.nn.activations.api import gelu as gelu
from jax_ext._src.nn.activations.api import glu as glu
from jax_ext._src.nn.activations.api import hard_sigmoid as hard_sigmoid
from jax_ext._src.nn.activations.api import hard_silu as hard_silu
from jax_ext._src.nn.activations.api import hard_tanh as hard_tanh
from jax_ext._src.nn.activations.api import identity as identity
from jax_ext._src.nn.activations.api import leaky_relu as leaky_relu
from jax_ext._src.nn.activations.api import log1mexp as log1mexp
from jax_ext._src.nn.activations.api import log_sigmoid as log_sigmoid
from jax_ext._src.nn.activations.api import mish as mish
from jax_ext._src.nn.activations.api import relu as relu
from jax_ext._src.nn.activations.api import relu6 as relu6
from jax_ext._src.nn.activations.api import selu as selu
from jax_ext._src.nn.activations.api import sigmoid as sigmoid
from jax_ext._src.nn.activations.api import silu as silu
from jax_ext._src.nn.activations.api import soft_sign as soft_sign
from jax_ext._src.nn.activations.api import softplus as softplus
from jax_ext._src.nn.activations.api import sparse_plus as sparse_plus
from jax_ext._src.nn.activations.api import sparse_sigmoid as sparse_sigmoid
from jax_ext._src.nn.activations.api import squareplus as squareplus
from jax_ext._src.nn.activations.api import tanh as tanh
from jax_ext._src.nn.one_hot import one_hot as one_hot
from jax_ext._src.nn.reductions import log_softmax as log_softmax
from jax_ext._src.nn.reductions import logmeanexp as logmeanexp
from jax_ext._src.nn.reductions import logsumexp as logsumexp
from jax_ext._src.nn.reductions import softmax as softmax
from jax_ext._src.nn.scaled_matmul import (
  get_scaled_dot_general_config as get_scaled_dot_general_config,
)
from jax_ext._src.nn.scaled_matmul import scaled_dot_general as scaled_dot_general
from jax_ext._src.nn.scaled_matmul import scaled_matmul as scaled_matmul
from jax_ext._src.nn.standardize import standardize as standardize
from jax_ext.nn import initializers as initializers

hard_swish = hard_silu
swish = silu

_public.publish(__name__)
