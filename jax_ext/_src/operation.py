"""What a fused operation and its back ends must provide, and how a back end is chosen."""

import abc
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._src import plugin
from jax_ext._src.promotion import compute_type

Arrays = dict[str, jax.Array]
Shapes = Mapping[str, jax.ShapeDtypeStruct]

REFERENCE = "xla"
KERNEL_TYPES = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16", "float64")))


def derivative_name(name: str) -> str:
  """The name of an array's tangent or cotangent."""
  return "d_" + name


class Operation(abc.ABC):
  """A hashable description of a problem: everything about a call but its arrays.

  Arrays go by name. The methods here see one example, without the axes that `vmap` adds.
  """

  implementation: str | None

  @abc.abstractmethod
  def backends(self) -> Sequence["Backend"]:
    """The fused back ends, best first."""

  @abc.abstractmethod
  def reference(self, operands: Arrays) -> Arrays:
    """The outputs in plain JAX. This defines the operation and all its derivatives."""

  def to_differentiate(self, operands: Arrays) -> Arrays:
    """The same, in the form that serves forward mode and higher derivatives best."""
    return self.reference(operands)

  @abc.abstractmethod
  def outputs(self, operands: Shapes) -> Shapes:
    """The shapes of the outputs."""

  @abc.abstractmethod
  def saved(self, operands: Shapes) -> Shapes:
    """What a forward pass keeps for the backward pass. It may include outputs, in a wider type."""


class Backend(abc.ABC):
  """One way to run an operation.

  Its arrays may have extra leading axes from `vmap`. An array of size 1 along one of them is
  shared, and a gradient of size 1 along one is summed over it.
  """

  name: str

  @abc.abstractmethod
  def why_not(self, operation: Any, operands: Shapes, platform: str | None) -> str | None:
    """Why it cannot serve this problem, or None if it can. A platform of None is not yet known."""

  def why_not_installed(self) -> str | None:
    """What the installation lacks, or None."""
    return None

  @abc.abstractmethod
  def forward(self, operation: Any, operands: Arrays, results: Shapes) -> Arrays:
    """Computes `results`: the outputs and, in training, the saved arrays."""

  @abc.abstractmethod
  def backward(self, operation: Any, arrays: Arrays, results: Shapes) -> Arrays:
    """Computes gradients from the operands, the saved arrays and the non-zero cotangents.

    They may come back in a wider type than was asked for.
    """


class CpuBackend(Backend):
  """A back end that is a pair of targets in the CPU plugin."""

  name = "cpu"
  forward_target: str
  backward_target: str

  @abc.abstractmethod
  def attributes(self, operation: Any) -> dict[str, Any]:
    """The operation's settings, as the targets take them."""

  def why_not(self, operation: Any, operands: Shapes, platform: str | None) -> str | None:
    if platform not in (None, "cpu"):
      return f"it runs on the CPU, and this program is for {platform}"
    for name, shape in operands.items():
      if jnp.issubdtype(shape.dtype, jnp.floating) and shape.dtype not in KERNEL_TYPES:
        return f"{name} is {shape.dtype}, and it takes {', '.join(map(str, KERNEL_TYPES))}"
    return None

  def why_not_installed(self) -> str | None:
    return plugin.why_missing(self.forward_target)

  def forward(self, operation: Any, operands: Arrays, results: Shapes) -> Arrays:
    return plugin.call(self.forward_target, operands, results, self.attributes(operation))

  def backward(self, operation: Any, arrays: Arrays, results: Shapes) -> Arrays:
    sums = {name: widened(shape) for name, shape in results.items()}
    return plugin.call(self.backward_target, arrays, sums, self.attributes(operation))


def widened(shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
  return jax.ShapeDtypeStruct(shape.shape, compute_type(shape.dtype))


def sum_to(array: jax.Array, shape: Sequence[int]) -> jax.Array:
  """Sums over the axes where `shape`, of the same rank, has size 1."""
  axes = tuple(axis for axis, size in enumerate(shape) if size != array.shape[axis])
  return array.sum(axes, keepdims=True) if axes else array


def choose_backend(operation: Operation, operands: Shapes, platform: str | None) -> Backend | None:
  """The back end that serves a problem on a platform. None stands for the reference."""
  backends = {backend.name: backend for backend in operation.backends()}
  named = operation.implementation
  if named == REFERENCE:
    return None
  if named is not None:
    if named not in backends:
      choices = ", ".join(map(repr, (None, REFERENCE, *backends)))
      raise ValueError(f"implementation: expected one of {choices}, got {named!r}")
    backend = backends[named]
    if reason := backend.why_not(operation, operands, platform) or backend.why_not_installed():
      raise ValueError(f"implementation={named!r} cannot serve this call: {reason}")
    return backend
  for backend in backends.values():
    if backend.why_not(operation, operands, platform):
      continue
    if not (missing := backend.why_not_installed()):
      return backend
    warnings.warn(f"jax_ext is running plain JAX, which is slower: {missing}", stacklevel=2)
  return None
