"""Prepared weights as pytrees, which checkpoints, pickles and exported programs store.

A checkpoint such as Orbax's stores a pytree's arrays and keys. It takes the static fields from the
template that it is restored into, and casts the arrays to the template's types. Prepared weights
therefore carry a *label*: a key with no array, which names their storage and what they were
prepared for. A template with another label does not match the file.
"""

import abc
import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar

import jax

from jax_ext._src.dense import rounding
from jax_ext._src.dense.quantization import Quantization


@dataclasses.dataclass(frozen=True)
class Label:
  """A pytree like `{text: None}`, except that all labels have equal structures.

  Exported programs record no label, and JAX tells calls apart by the arrays' types anyway.
  """

  text: str = dataclasses.field(default="", compare=False)
  # None, unless a library has mapped over the Nones too, as Orbax does.
  child: object = dataclasses.field(default=None, compare=False)

  def _flatten(self) -> tuple[tuple[object], "Label"]:
    return (self.child,), self if self.child is None else Label(self.text)

  def _flatten_with_keys(self) -> tuple[list[tuple[object, object]], "Label"]:
    return [(jax.tree_util.DictKey(self.text), self.child)], Label(self.text)


jax.tree_util.register_pytree_with_keys(
  Label,
  Label._flatten_with_keys,
  lambda label, children: Label(label.text, *children),
  Label._flatten,
)
jax.export.register_pytree_node_serialization(
  Label,
  serialized_name="jax_ext.Label",
  serialize_auxdata=lambda _: b"",
  deserialize_auxdata=lambda _: Label(),
)


class Prepared(abc.ABC):
  """What the classes of prepared weights share. Each is a frozen dataclass."""

  _ARRAYS: ClassVar[tuple[str, ...]]  # The fields that hold an array or None. They come first.
  given_type: str
  version: int
  label: Label

  @abc.abstractmethod
  def _purpose(self) -> str:
    """What they were prepared for. Checkpoints hold this text, so it must not change."""

  @abc.abstractmethod
  def _matrices(self) -> dict[str, jax.Array]:
    """The arrays that hold the matrices, by their names as a call's operands."""

  @abc.abstractmethod
  def _storage(self) -> str:
    """For people to read."""

  def _types(self) -> str:
    """All that a restored array's meaning depends on. Checkpoints hold this text too."""
    return self._storage()

  def _quantization(self) -> Quantization | None:
    return None

  def _run_length(self) -> int | None:
    """That of `rounding.rounded`, if the activations are rounded."""
    return None

  def __post_init__(self) -> None:
    # A label that is there stays, because JAX and Orbax put other things in the arrays' places.
    if not self.label.text and all(hasattr(x, "dtype") for x in self._matrices().values()):
      text = re.sub(r"\W+", "_", f"{self._types()} {self._purpose()}")
      vars(self)["label"] = Label(text)

  def __getstate__(self) -> dict[str, object]:
    """A pickle has the types and the static fields themselves."""
    return {name: value for name, value in vars(self).items() if name != "label"}

  def __setstate__(self, state: dict[str, object]) -> None:
    vars(self).update(state, label=Label())
    self.__post_init__()


class Version1(Prepared):
  panels_v1: jax.Array
  scales: jax.Array | None

  def _matrices(self) -> dict[str, jax.Array]:
    return {"panels": self.panels_v1} | ({} if self.scales is None else {"scales": self.scales})

  def _storage(self) -> str:
    return str(getattr(self.panels_v1, "dtype", self.panels_v1))


class Version2(Prepared):
  panels_v2: jax.Array
  scales: jax.Array
  zero_points: jax.Array | None
  bits: int
  group_size: int | None
  activations: str | None

  def _matrices(self) -> dict[str, jax.Array]:
    arrays = {"panels": self.panels_v2, "scales": self.scales}
    return arrays | ({} if self.zero_points is None else {"zero_points": self.zero_points})

  def _storage(self) -> str:
    groups = f", groups of {self.group_size}" if self.group_size else ""
    activations = f", {self.activations} activations" if self.activations else ""
    return f"int{self.bits}{groups}{activations}"

  def _types(self) -> str:
    return (
      f"int{self.bits} group {self.group_size or 'all'} scales {self.scales.dtype} "
      f"zero points {int(self.zero_points is not None)}"
    )

  def _quantization(self) -> Quantization:
    return Quantization(self.bits, self.group_size)

  def _run_length(self) -> int | None:
    return rounding.run_length(self.group_size) if self.activations else None


Class = TypeVar("Class", bound=type[Prepared])
CLASSES: list[type[Prepared]] = []  # Those that `stored_pytree` has registered.


def stored_pytree(module: str) -> Callable[[Class], Class]:
  """Makes a class of prepared weights a pytree that pickles and exports under its public name."""

  def register(cls: Class) -> Class:
    cls.__module__, data = module, (*cls._ARRAYS, "label")
    static = [field.name for field in dataclasses.fields(cls) if field.name not in data]  # type: ignore[arg-type]
    jax.tree_util.register_dataclass(cls, data, static)

    def from_children(aux_data: Sequence[object], children: Sequence[object]) -> Prepared:
      # An exported program may have no label.
      return cls(*children[: len(cls._ARRAYS)], *aux_data)

    jax.export.register_pytree_node_serialization(
      cls,
      serialized_name=f"{module}.{cls.__name__}",
      serialize_auxdata=lambda values: json.dumps(values).encode(),
      deserialize_auxdata=lambda text: tuple(json.loads(text)),
      from_children=from_children,
    )
    CLASSES.append(cls)
    return cls

  return register


def arrays(prepared: Prepared) -> dict[str, jax.Array | None]:
  return {name: getattr(prepared, name) for name in prepared._ARRAYS}
