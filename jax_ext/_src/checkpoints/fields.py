"""A layer's fields, which the caller, the file's settings and the weights' shapes must agree on."""

import dataclasses
import re
from typing import Any

from jax_ext._src.checkpoints.flat import Layer
from jax_ext._src.recurrent import layers

_BY_GATES: dict[int, type[Layer]] = {4: layers.LSTM, 3: layers.GRU, 1: layers.Elman}


class Recorded(dict[str, Any]):
  """What a file says of one layer. Each setting is popped when it is used."""

  def __init__(self, stem: str, settings: dict[str, Any]) -> None:
    super().__init__(settings)
    self.origin = repr(stem.rstrip("./"))

  def require(self, name: str, *allowed: Any) -> Any:
    if name in self and self[name] not in allowed:
      self._refuse(name, " or ".join(map(repr, allowed)))
    return self.pop(name, None)

  def refuse_unused(self, harmless: str) -> None:
    for name, value in self.items():
      if value is not None and not re.fullmatch(harmless, name):
        self._refuse(name, "none")

  def _refuse(self, name: str, expected: str) -> None:
    raise ValueError(
      f"{name} of {self.origin}: expected {expected}, got {self[name]!r}. "
      f"To read the weights all the same, pass ignore={name!r}"
    )


class Fields:
  def __init__(self, options: dict[str, Any]) -> None:
    self._known = {name: (value, "the call") for name, value in options.items()}

  def set(self, origin: str, **values: Any) -> None:
    for name, value in values.items():
      known, where = self._known.setdefault(name, (value, origin))
      if known != value:
        raise ValueError(
          f"{name}: expected {value!r}, as in {origin}, got {known!r} in {where}"
          + ". Layers that differ are read one by one, with `prefix`" * (where != "the call")
        )

  def layer(self, key: str, rows: int, **sizes: Any) -> Layer:
    """The layer whose recurrent matrix, at `key`, has `rows` outputs."""
    units = sizes["hidden_size"]
    if units == 0 or rows % units or rows // units not in _BY_GATES:
      raise ValueError(f"{key!r}: expected 1, 3 or 4 gates of {units} units, got {rows} in all")
    kind = _BY_GATES[rows // units]
    self.set(f"the weights at {key!r}", type=kind, **sizes)
    known = {name: each for name, each in self._known.items() if name != "type"}
    if kind is not layers.Elman:
      activation, where = known.pop("nonlinearity", ("tanh", ""))
      if activation != "tanh":
        raise ValueError(
          f"nonlinearity: expected 'tanh', the only activation of rnn.{kind.__name__}, "
          f"got {activation!r} in {where}"
        )
    if unknown := known.keys() - {field.name for field in dataclasses.fields(kind)}:
      raise TypeError(f"options: expected fields of rnn.{kind.__name__}, got {sorted(unknown)}")
    return kind(**{name: value for name, (value, _) in known.items()})
