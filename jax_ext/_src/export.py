"""What `jax.export` needs to accept programs that call our kernels."""

import itertools

import jax

from jax_ext._src.attention.operation import Attention
from jax_ext._src.recurrent.operation import Recurrent


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
  """Pass this as `disabled_checks`. The artefact runs in any process that has imported jax_ext.

  >>> x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length, 2, 8"), jnp.float32)
  >>> attend = jax.jit(nn.dot_product_attention)
  >>> export = jax.export.export(attend, disabled_checks=jax_ext.export_checks())
  >>> export(x, x, x).call(*[jnp.ones((1, 5, 2, 8))] * 3).shape
  (1, 5, 2, 8)
  """
  backends = itertools.chain(Attention.backends, Recurrent.backends)
  targets = (target for backend in backends for target in backend.targets())
  return [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
