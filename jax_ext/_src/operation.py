"""What a fused operation and its back ends must provide, and how a back end is chosen."""

import abc
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.extend.backend
import jax.numpy as jnp

from jax_ext._src import plugin, settings
from jax_ext._src.promotion import compute_type

Arrays = dict[str, jax.Array]
Shapes = Mapping[str, jax.ShapeDtypeStruct]

REFERENCE = "xla"
PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
KERNEL_TYPES = tuple(map(jnp.dtype, ("float32", "bfloat16", "float16", "float64")))


def derivative_name(name: str) -> str:
  """The name of an array's tangent or cotangent."""
  return "d_" + name


def primal_name(name: str) -> str:
  return name.removeprefix(derivative_name(""))


class Operation(abc.ABC):
  """A hashable description of a problem: everything about a call but its arrays.

  Arrays go by name. The methods here see one example, without the axes that `vmap` adds.
  """

  implementation: str | None

  kind: ClassVar[str]
  backends: ClassVar[tuple["Backend", ...]]  # Best first.

  def __init_subclass__(cls) -> None:
    settings.register(cls.implementations())

  @classmethod
  def implementations(cls) -> tuple[str, ...]:
    return REFERENCE, *(backend.name for backend in cls.backends)

  @classmethod
  def named(cls, given: Any) -> str | None:
    """Checks an `implementation` argument, and applies the default that is in force."""
    return settings.implementation(given, cls.implementations())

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

  def kept(self, operands: Shapes) -> Shapes:
    """What this call saves. Unless it names a back end, that must suit any of them."""
    named = (backend for backend in self.backends if backend.name == self.implementation)
    return backend.keeps(self, operands) if (backend := next(named, None)) else self.saved(operands)

  @abc.abstractmethod
  def axis_names(self, name: str, operands: Shapes) -> tuple[str | None, ...]:
    """For an operand, output or saved array, the axes along which the work can be split."""

  @abc.abstractmethod
  def flops(self, operands: Shapes, backward: bool) -> float:
    """In the matrix products, before any saving that depends on the arrays' values."""

  @abc.abstractmethod
  def reference_bytes(self, operands: Shapes) -> int:
    """About how much memory the reference works in."""


class Backend(abc.ABC):
  """One way to run an operation.

  Its arrays may have extra leading axes from `vmap`. An array of size 1 along one of them is
  shared, and a gradient of size 1 along one is summed over it.
  """

  name: str
  platform: str | None = None  # The only one that it runs on.
  types: tuple[str, ...] = ()  # The only floating types that it takes.
  is_opaque = False  # Whether it makes calls that XLA cannot split between devices by itself.
  # Whether an exported program may hold it unasked. Such a program may run on any machine.
  is_portable = True

  @abc.abstractmethod
  def scratch_bytes(self, operation: Any, operands: Shapes, backward: bool) -> int:
    """About how much memory it works in, besides its operands, results and saved arrays."""

  def runs_on(self, platform: str) -> bool:
    return self.platform in (None, platform)

  @abc.abstractmethod
  def why_unsupported(self, operation: Any, operands: Shapes) -> str | None:
    """Why it cannot serve this problem on its own platform, or None if it can."""

  def why_not(self, operation: Any, operands: Shapes, platform: str | None) -> str | None:
    """The same on any platform. None is one that is not yet known."""
    if platform is not None and not self.runs_on(platform):
      return f"it runs on {self.platform}, and this program is for {platform}"
    return self.why_unsupported(operation, operands)

  def why_not_this_pass(self, operation: Any, shapes: Shapes) -> str | None:
    """Why plain JAX runs in its place, for a pass with these arrays and results."""
    return None

  def why_not_type(self, name: str, dtype: Any) -> str | None:
    if str(dtype) in self.types:
      return None
    return f"{name} is {dtype}, and it takes {', '.join(self.types[:-1])} or {self.types[-1]}"

  def why_not_installed(self) -> str | None:
    """What the installation lacks, or None."""
    return None

  def keeps(self, operation: Any, operands: Shapes) -> Shapes:
    """The saved arrays that its backward pass reads, in types no wider than it needs."""
    return operation.saved(operands)

  def targets(self) -> Sequence[str]:
    """Our custom calls that it makes, which exported programs may hold."""
    return ()

  @abc.abstractmethod
  def forward(self, operation: Any, operands: Arrays, results: Shapes) -> Arrays:
    """Computes `results`: the outputs and, in training, the saved arrays."""

  @abc.abstractmethod
  def backward(self, operation: Any, arrays: Arrays, results: Shapes) -> Arrays:
    """Computes gradients from the operands, the saved arrays and the non-zero cotangents."""


class CpuBackend(Backend):
  """A back end that is a pair of targets in the CPU plugin."""

  name = platform = "cpu"
  types = tuple(map(str, KERNEL_TYPES))
  is_opaque = True
  forward_target: str
  backward_target: str

  @abc.abstractmethod
  def attributes(self, operation: Any) -> dict[str, Any]:
    """The operation's settings, as the targets take them."""

  def why_unsupported(self, operation: Any, operands: Shapes) -> str | None:
    for name, shape in operands.items():
      if jnp.issubdtype(shape.dtype, jnp.floating) and shape.dtype not in KERNEL_TYPES:
        return self.why_not_type(name, shape.dtype)
    return None

  def why_not_installed(self) -> str | None:
    return plugin.why_missing("cpu", self.forward_target)

  def targets(self) -> Sequence[str]:
    return self.forward_target, self.backward_target

  def forward(self, operation: Any, operands: Arrays, results: Shapes) -> Arrays:
    return plugin.call(self.forward_target, operands, results, self.attributes(operation))

  def backward(self, operation: Any, arrays: Arrays, results: Shapes) -> Arrays:
    return plugin.call(self.backward_target, arrays, results, self.attributes(operation))


def widened(shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
  return jax.ShapeDtypeStruct(shape.shape, compute_type(shape.dtype))


def sum_to(array: jax.Array, shape: Sequence[int]) -> jax.Array:
  """Sums over the axes where `shape`, of the same rank, has size 1."""
  axes = tuple(axis for axis, size in enumerate(shape) if size != array.shape[axis])
  return array.sum(axes, keepdims=True) if axes else array


def default_platform() -> str:
  backend = jax.extend.backend.get_backend()
  if backend.platform != "gpu":
    return backend.platform
  return "rocm" if "rocm" in backend.platform_version.lower() else "cuda"


def choose_backend(
  operation: Operation, operands: Shapes, platform: str | None, exporting: bool = False
) -> Backend | None:
  """The back end that serves a problem on a platform. None stands for the reference."""
  backends = {backend.name: backend for backend in operation.backends}
  named = operation.implementation
  if named == REFERENCE:
    return None
  if named is not None:
    backend = backends[named]
    if reason := backend.why_not(operation, operands, platform) or backend.why_not_installed():
      raise ValueError(f"implementation={named!r} cannot serve this call: {reason}")
    return backend
  for backend in backends.values():
    if (exporting and not backend.is_portable) or backend.why_not(operation, operands, platform):
      continue
    if not (missing := backend.why_not_installed()):
      return backend
    warnings.warn(f"jax_ext is running plain JAX, which is slower: {missing}", stacklevel=2)
  return None
