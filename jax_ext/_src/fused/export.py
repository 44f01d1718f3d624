"""What `jax.export` needs to accept programs that call our kernels."""

import jax

from jax_ext._src.fused.operation import OPERATIONS


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
  """Lets a program that calls our kernels be exported. It runs wherever jax_ext is imported.

  Returns:
    The ``disabled_checks`` for :func:`jax.export.export`.

  Examples:
    >>> x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length, 2, 8"), jnp.float32)
    >>> attend = jax.jit(nn.dot_product_attention)
    >>> export = jax.export.export(attend, disabled_checks=jax_ext.export_checks())
    >>> export(x, x, x).call(*[jnp.ones((1, 5, 2, 8))] * 3).shape
    (1, 5, 2, 8)
  """
  backends = (backend for operation in OPERATIONS.values() for backend in operation.backends)
  targets = dict.fromkeys(target for backend in backends for target in backend.targets)
  return [jax.export.DisabledSafetyCheck.custom_call(target) for target in targets]
