"""Transformations of a function of four arrays that gives one. They keep its arguments."""

import functools

import jax
import jax.numpy as jnp
from jax import P
from jax.sharding import AxisType


def with_gradients(f):
  def transformed(*x):
    y, pullback = jax.vjp(f, *x)
    ramp = (jnp.arange(y.shape[-1]) * 3 % 7 - 3) / 4  # Exact in any type.
    return y, pullback(jnp.zeros_like(y) + ramp.astype(y.dtype))

  return transformed


def vmap(f, in_axes, size=3):
  def stack(x, axis):
    return x if axis is None else jnp.stack([x / (-2) ** i for i in range(size)], axis)

  return lambda *x: jax.vmap(f, in_axes)(*map(stack, x, in_axes))


_FIRST, _LAST, _SOME = (0, None, None, None), (None, None, None, 0), (0, None, 1, None)
_VMAPS = {
  "grad_of_vmap_of_the_first": lambda f: with_gradients(vmap(f, _FIRST)),
  "grad_of_vmap_of_the_last": lambda f: with_gradients(vmap(f, _LAST)),
  "grad_of_vmap_of_all": lambda f: with_gradients(vmap(f, (0, 0, 0, 0))),
  "vmap_of_grad": lambda f: vmap(with_gradients(f), _FIRST),
  "grad_of_nested_vmap": lambda f: with_gradients(vmap(vmap(vmap(f, _FIRST), _SOME, 2), _LAST, 2)),
  "vmap_of_grad_of_vmap": lambda f: vmap(with_gradients(vmap(f, _FIRST)), _LAST, 2),
  "jacrev": lambda f: jax.jacrev(lambda *x: f(*x)[0, 0].ravel()[:3], (0, 1, 2, 3)),
}
VMAPS = {name: lambda f, each=each: jax.jit(each(f)) for name, each in _VMAPS.items()}


def _mesh(kind):
  return jax.make_mesh((jax.device_count(),), ("x",), (kind,))


def _placed(kind, f, specs):
  shardings = tuple(jax.NamedSharding(_mesh(kind), spec) for spec in specs)
  return lambda *x: jax.jit(with_gradients(f))(*jax.device_put(x, shardings))


def _in_shard_map(f, specs):
  on_shards = jax.shard_map(f, mesh=_mesh(AxisType.Auto), in_specs=specs, out_specs=P("x"))
  return jax.jit(with_gradients(on_shards))


# These take the arguments' specs too, over an axis "x" of all the devices.
SHARDINGS = {
  "automatic": functools.partial(_placed, AxisType.Auto),
  "explicit": functools.partial(_placed, AxisType.Explicit),
  "shard_map": _in_shard_map,
}
