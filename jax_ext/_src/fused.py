"""Runs an `Operation` as JAX primitives, so that its kernels compose with every transformation.

`custom_vjp` would rule out forward mode, so there are three primitives:

- `forward` computes the outputs and, in training, what the backward pass needs.
- `tangent` is linear in the operands' tangents, and runs in plain JAX.
- `backward` is the transpose of `tangent`. Reverse mode therefore never runs `tangent`.

Higher derivatives differentiate the reference. Back ends are chosen at lowering, when the platform
is known. Each `vmap` adds a leading axis to every array, of size 1 where the array is not mapped.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jax_ext._src import compat, partitioning
from jax_ext._src.operation import (
  PLATFORMS,
  REFERENCE,
  Arrays,
  Operation,
  Shapes,
  choose_backend,
  derivative_name,
  primal_name,
  sum_to,
  widened,
)


@dataclasses.dataclass(frozen=True)
class Call:
  """The one parameter of each primitive."""

  operation: Operation
  operands: tuple[str, ...]
  # The names of the primitive's arguments: the operands, then any saved arrays and derivatives.
  arguments: tuple[str, ...]
  mapped: int = 0  # How many leading axes come from `vmap`.
  training: bool = False
  unused: frozenset[str] = frozenset()  # Results of `forward` that nothing reads.
  # For `backward`: the operands to differentiate, each with the mapped axes to sum over.
  gradients: tuple[tuple[str, tuple[bool, ...]], ...] = ()

  def named(self, arguments: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(self.arguments, arguments, strict=True))

  def example(self, arrays: Mapping[str, Any]) -> Shapes:
    """The shapes of one example's operands."""
    return {
      name: jax.ShapeDtypeStruct(arrays[name].shape[self.mapped :], arrays[name].dtype)
      for name in self.operands
    }

  def mapped_shape(self, arrays: Mapping[str, Any]) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(array.shape[: self.mapped] for array in arrays.values()))

  def axis_names(self, arrays: Mapping[str, Any]) -> partitioning.NameAxes:
    mapped, example = tuple(f"mapped{axis}" for axis in range(self.mapped)), self.example(arrays)
    return lambda name: mapped + self.operation.axis_names(primal_name(name), example)


def run(operation: Operation, operands: Arrays) -> Arrays:
  """The operation's outputs, by the implementation that it names or else the best one."""
  call = Call(operation, tuple(operands), tuple(operands))
  example, name_axes = call.example(operands), call.axis_names(operands)
  operands = partitioning.aligned(operands, name_axes)
  if operation.implementation == REFERENCE:
    outputs = operation.outputs(example)
    return partitioning.over_explicit_mesh(operation.reference, operands, outputs, name_axes)
  if operation.implementation is not None:
    choose_backend(operation, example, None)  # Refuses as early as it can.
  return _bind(forward_p, call, {name: operands[name] for name in call.operands})


def _bind(primitive: core.Primitive, call: Call, arrays: Arrays, **changes: Any) -> Arrays:
  call = dataclasses.replace(call, arguments=tuple(arrays), unused=frozenset(), **changes)
  results = primitive.bind(*arrays.values(), call=call)
  return dict(zip(result_shapes(primitive, call, arrays), results, strict=True))


def result_shapes(primitive: core.Primitive, call: Call, arrays: Mapping[str, Any]) -> Shapes:
  example, mapped = call.example(arrays), call.mapped_shape(arrays)
  if primitive is backward_p:
    return {
      derivative_name(name): jax.ShapeDtypeStruct(
        (*(1 if summed else size for size, summed in zip(mapped, sums, strict=True)), *shape.shape),
        shape.dtype,
      )
      for name, sums in call.gradients
      for shape in [example[name]]
    }
  shapes = dict(call.operation.outputs(example))
  if primitive is forward_p and call.training:
    shapes.update(call.operation.kept(example))
  return {
    name: jax.ShapeDtypeStruct((*mapped, *shape.shape), shape.dtype)
    for name, shape in shapes.items()
    if primitive is tangent_p or name not in call.unused
  }


# The three primitives in plain JAX. They ignore the saved arrays, and so depend on the operands in
# full: that is why those arrays need no derivatives of their own.


def _map(function: Callable[[Arrays], Arrays], arrays: Arrays, sizes: Sequence[int]) -> Arrays:
  if not sizes:
    return function(arrays)
  axes = {name: None if array.shape[0] == 1 else 0 for name, array in arrays.items()}
  arrays = {name: array[0] if axes[name] is None else array for name, array in arrays.items()}
  inner = functools.partial(_map, function, sizes=sizes[1:])
  return jax.vmap(inner, (axes,), axis_size=sizes[0])(arrays)


def _plain_forward(call: Call, arrays: Arrays) -> Arrays:
  outputs = _map(call.operation.reference, arrays, call.mapped_shape(arrays))
  return {
    name: outputs[name].astype(shape.dtype) if name in outputs else jnp.zeros_like(shape)
    for name, shape in result_shapes(forward_p, call, arrays).items()
  }


def _plain_tangent(call: Call, arrays: Arrays, sizes: Sequence[int] | None = None) -> Arrays:
  def of_example(example: Arrays) -> Arrays:
    operands = {name: example[name] for name in call.operands}
    moving = [name for name in call.operands if derivative_name(name) in example]
    return jax.jvp(
      lambda varied: call.operation.to_differentiate({**operands, **varied}),
      ({name: example[name] for name in moving},),
      ({name: example[derivative_name(name)] for name in moving},),
    )[1]

  return _map(of_example, arrays, call.mapped_shape(arrays) if sizes is None else sizes)


def _plain_backward(call: Call, arrays: Arrays) -> Arrays:
  operands = {name: arrays[name] for name in call.operands}
  outputs = result_shapes(tangent_p, call, arrays)
  cotangents = {
    name: jnp.broadcast_to(arrays[derivative_name(name)], shape.shape)
    for name, shape in outputs.items()
    if derivative_name(name) in arrays
  }

  def linear(tangents: Arrays) -> Arrays:
    results = _plain_tangent(call, {**operands, **tangents}, call.mapped_shape(arrays))
    return {name: results[name] for name in cotangents}

  zeros = jax.tree.map(jnp.zeros_like, dict(result_shapes(backward_p, call, arrays)))
  return jax.linear_transpose(linear, partitioning.varying_like(zeros, arrays))(cotangents)[0]


# Derivatives.


def _nonzero(named: Mapping[str, Any]) -> Arrays:
  return {name: value for name, value in named.items() if not isinstance(value, ad.Zero)}


def _zero_like(array: jax.Array) -> ad.Zero:
  return ad.Zero(jax.typeof(array).to_tangent_aval())


def _forward_jvp(
  primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call
) -> tuple[list[jax.Array], list[Any]]:
  operands = call.named(primals)
  computed = _bind(forward_p, call, operands, training=True)
  saved = {name: computed[name] for name in call.operation.kept(call.example(operands))}
  moved = {derivative_name(name): value for name, value in _nonzero(call.named(tangents)).items()}
  derivatives = _bind(tangent_p, call, {**operands, **saved, **moved}) if moved else {}
  results = {
    name: computed[name].astype(shape.dtype)
    for name, shape in result_shapes(forward_p, call, operands).items()
  }
  return list(results.values()), [
    derivatives[name].astype(result.dtype) if name in derivatives else _zero_like(result)
    for name, result in results.items()
  ]


def _higher_jvp(
  primitive: core.Primitive, primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call
) -> tuple[list[jax.Array], list[jax.Array]]:
  arrays, moved = call.named(primals), _nonzero(call.named(tangents))
  results = _bind(primitive, call, arrays)
  plain, name_axes = functools.partial(_PLAIN[primitive], call), call.axis_names(arrays)
  shapes = result_shapes(primitive, call, arrays)
  _, derivatives = jax.jvp(
    lambda varied: partitioning.over_explicit_mesh(plain, {**arrays, **varied}, shapes, name_axes),
    ({name: arrays[name] for name in moved},),
    (moved,),
  )
  return list(results.values()), [derivatives[name] for name in results]


def _split_linear(call: Call, arguments: Sequence[Any]) -> tuple[Arrays, dict[str, Any]]:
  """A transposed call's operands and saved arrays, and the types of its unknown derivatives."""
  named = call.named(arguments)
  unknown = {name: value.aval for name, value in named.items() if ad.is_undefined_primal(value)}
  derivatives = set(map(derivative_name, call.arguments)) | set(unknown)
  fixed = {name: value for name, value in named.items() if name not in derivatives}
  return fixed, unknown


def _tangent_transpose(cotangents: Sequence[Any], *arguments: Any, call: Call) -> list[Any]:
  fixed, unknown = _split_linear(call, arguments)
  outputs = map(derivative_name, call.operation.outputs(call.example(fixed)))
  given = _nonzero(dict(zip(outputs, cotangents, strict=True)))
  wanted = tuple(
    (name, tuple(size == 1 for size in unknown[derivative_name(name)].shape[: call.mapped]))
    for name in call.operands
    if derivative_name(name) in unknown
  )
  gradients = _bind(backward_p, call, {**fixed, **given}, gradients=wanted) if given else {}
  return [gradients.get(name) for name in call.arguments]


def _backward_transpose(cotangents: Sequence[Any], *arguments: Any, call: Call) -> list[Any]:
  fixed, unknown = _split_linear(call, arguments)
  wanted = [derivative_name(name) for name, _ in call.gradients]
  given = dict(zip(wanted, map(ad.instantiate_zeros, cotangents), strict=True))
  tangents = _bind(tangent_p, call, {**fixed, **given}, gradients=())
  sizes = call.mapped_shape({**fixed, **given, **unknown})
  results = {}
  for name, tangent in tangents.items():
    if aval := unknown.get(derivative_name(name)):
      whole = jnp.broadcast_to(tangent, (*sizes, *aval.shape[call.mapped :]))
      results[derivative_name(name)] = sum_to(whole, aval.shape)
  return [results.get(name) for name in call.arguments]


# The rules that all three share.


def _abstract_eval(primitive: core.Primitive, *avals: Any, call: Call) -> list[Any]:
  types = call.named(avals)
  shapes = result_shapes(primitive, call, types)
  shardings = partitioning.result_shardings(types, shapes, call.axis_names(types))
  # Inside `shard_map`, results vary as the operands do.
  return [
    avals[0].update(shape.shape, shape.dtype, weak_type=False, sharding=sharding)
    for shape, sharding in zip(shapes.values(), shardings, strict=True)
  ]


def _drop_unused(used: list[bool], equation: core.JaxprEqn) -> tuple[list[bool], Any]:
  if not any(used):
    return [False] * len(equation.invars), None
  call = equation.params["call"]
  if equation.primitive is backward_p:
    call = dataclasses.replace(call, gradients=tuple(itertools.compress(call.gradients, used)))
  else:
    names = result_shapes(forward_p, call, call.named([atom.aval for atom in equation.invars]))
    used = [True, *used[1:]]  # Every kernel writes its first result.
    unused = {name for name, read in zip(names, used, strict=True) if not read}
    call = dataclasses.replace(call, unused=call.unused | unused)
  results = list(itertools.compress(equation.outvars, used))
  return [True] * len(equation.invars), equation.replace(params={"call": call}, outvars=results)


def _batch(
  primitive: core.Primitive, arguments: Sequence[Any], axes: Sequence[int | None], *, call: Call
) -> tuple[Sequence[jax.Array], list[int]]:
  arguments = [
    array.reshape(1, *array.shape) if axis is None else jnp.moveaxis(array, axis, 0)
    for array, axis in zip(arguments, axes, strict=True)
  ]
  gradients = tuple((name, (False, *sums)) for name, sums in call.gradients)
  call = dataclasses.replace(call, mapped=call.mapped + 1, gradients=gradients)
  results = primitive.bind(*arguments, call=call)
  return results, [0] * len(results)


def _lower(
  primitive: core.Primitive,
  platform: str,
  context: mlir.LoweringRuleContext,
  *values: Any,
  call: Call,
) -> Any:
  types = call.named(context.avals_in)
  name_axes, shapes = call.axis_names(types), result_shapes(primitive, call, types)
  backend = choose_backend(call.operation, call.example(types), platform, compat.is_export(context))
  if backend and backend.why_not_this_pass(call.operation, {**types, **shapes}):
    backend = None
  explicit = partitioning.is_explicitly_split(context.avals_in)

  def on_shard(arrays: Arrays) -> Arrays:
    if backend is None or primitive is tangent_p:
      return _PLAIN[primitive](call, arrays)
    asked = result_shapes(primitive, call, arrays)
    kernel = functools.partial(backend.forward, call.operation)
    if primitive is backward_p:
      asked = {name: widened(shape) for name, shape in asked.items()}
      kernel = functools.partial(backend.backward, call.operation)
    if backend.is_opaque and not explicit and compat.compiler_will_partition(context):
      return partitioning.over_automatic_mesh(kernel, arrays, asked, name_axes)
    return kernel(arrays, asked)

  def compute(*arguments: jax.Array) -> list[jax.Array]:
    results = partitioning.over_explicit_mesh(on_shard, call.named(arguments), shapes, name_axes)
    return [results[name].astype(shape.dtype) for name, shape in shapes.items()]

  return mlir.lower_fun(compute)(context, *values)


def _define(name: str) -> core.Primitive:
  primitive = core.Primitive(name)
  primitive.multiple_results = True
  compiled = jax.jit(primitive.bind, static_argnames="call")

  @primitive.def_impl
  def eager(*arguments: jax.Array, call: Call) -> Sequence[jax.Array]:
    with jax.disable_jit(False):
      return compiled(*arguments, call=call)

  primitive.def_abstract_eval(functools.partial(_abstract_eval, primitive))
  batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
  for platform in (None, *PLATFORMS):
    lower = functools.partial(_lower, primitive, platform or "another platform")
    mlir.register_lowering(primitive, lower, platform=platform)
  compat.needs_devices_when_lowered(primitive)
  return primitive


forward_p = _define("jax_ext_forward")
tangent_p = _define("jax_ext_tangent")
backward_p = _define("jax_ext_backward")

_PLAIN: dict[core.Primitive, Callable[[Call, Arrays], Arrays]] = {
  forward_p: _plain_forward,
  tangent_p: _plain_tangent,
  backward_p: _plain_backward,
}
ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_jvps[tangent_p] = functools.partial(_higher_jvp, tangent_p)
ad.primitive_jvps[backward_p] = functools.partial(_higher_jvp, backward_p)
ad.primitive_transposes[tangent_p] = _tangent_transpose
ad.primitive_transposes[backward_p] = _backward_transpose
compat.register_pruning(forward_p, _drop_unused)
compat.register_pruning(backward_p, _drop_unused)
