"""Finds hand-written attention and unstable spellings in a traced program."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jax_ext._src.explain.graph import Node

_RESHAPING = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze"}
_RESHAPING |= {"stop_gradient", "transpose", "sharding_constraint", "pvary", "name"}
# What may lie between attention's products and its softmax: scales, biases, masks, caps, dropout.
_ADJUSTING = _RESHAPING | {"add", "sub", "mul", "div", "select_n", "tanh", "max", "min"}


@dataclasses.dataclass(frozen=True)
class Advice:
  source: str
  found: str
  use: str
  bytes: int | None = None  # Of the T×S array, for attention.


def _made_by(value: Any, primitive: str) -> Node | None:
  """The node behind any reshaping, if it is of that kind."""
  while isinstance(value, Node) and value.primitive in _RESHAPING:
    value = value.inputs[0]
  return value if isinstance(value, Node) and value.primitive == primitive else None


def _is_result_of(value: Any, function: str) -> Any:
  while isinstance(value, Node):
    if value.result_of and value.result_of[0] == function:
      return value
    value = value.inputs[0] if value.primitive in _RESHAPING else None
  return None


def _constant(value: Any) -> float | None:
  while isinstance(value, Node) and value.primitive in _RESHAPING:
    value = value.inputs[0]
  known = value is not None and not isinstance(value, Node) and np.ndim(value) == 0
  return float(np.real(value)) if known else None


def _upstream(value: Any, through: set[str], limit: int = 64) -> Iterator[Node]:
  """The nearest nodes before a value, going back through the given primitives only."""
  queue = [value] if isinstance(value, Node) else []
  for node in queue:
    yield node
    if node.primitive in through and len(queue) < limit:
      queue += [each for each in node.inputs if isinstance(each, Node) and each not in queue]


def _softmax_input(value: Any) -> list[Any]:
  """A list of the softmax's input if the value is a softmax, and otherwise an empty one."""
  if node := _is_result_of(value, "softmax"):
    return [node.result_of[1]]
  if (ratio := _made_by(value, "div")) and (top := _made_by(ratio.inputs[0], "exp")):
    total = _made_by(ratio.inputs[1], "reduce_sum")
    if total and _made_by(total.inputs[0], "exp"):
      return [top.inputs[0]]
  return []


def _exp_plus_one(value: Any) -> Node | None:
  if total := _made_by(value, "add"):
    for one, other in (total.inputs, total.inputs[::-1]):
      if _constant(one) == 1:
        return _made_by(other, "exp")
  return None


def _is_sigmoid(value: Any) -> bool:
  ratio = _made_by(value, "div")
  spelled = ratio and _constant(ratio.inputs[0]) == 1 and _exp_plus_one(ratio.inputs[1])
  return bool(spelled or _made_by(value, "logistic") or _is_result_of(value, "sigmoid"))


def _may_overflow(exponential: Node | None) -> bool:
  """False if a maximum was subtracted, or a size negated, on the way to it."""
  if exponential is None:
    return False
  guards = {"reduce_max", "abs"}
  return not any(
    node.primitive in guards for node in _upstream(exponential.inputs[0], _ADJUSTING | {"neg"}, 16)
  )


def _about_log(node: Node) -> Iterator[tuple[str, str]]:
  (argument,) = node.inputs
  if node.primitive == "log1p":
    if _may_overflow(_made_by(argument, "exp")):
      yield "log(1 + exp(x))", "nn.softplus"
    return
  if _may_overflow(_exp_plus_one(argument)):
    yield "log(1 + exp(x))", "nn.softplus"
  if total := _made_by(argument, "add"):  # An epsilon hides the infinity, but not the lost digits.
    others = [each for each in total.inputs if not 0 < (_constant(each) or 0) < 1e-3]
    argument = others[0] if len(others) == 1 else argument
  rest = _made_by(argument, "sub")
  if _softmax_input(argument):
    yield "log of softmax", "nn.log_softmax"
  elif _is_sigmoid(argument) or (
    rest and _constant(rest.inputs[0]) == 1 and _is_sigmoid(rest.inputs[1])
  ):
    yield "log of sigmoid", "nn.log_sigmoid"
  elif (total := _made_by(argument, "reduce_sum")) and _may_overflow(
    _made_by(total.inputs[0], "exp")
  ):
    yield "log of a sum of exps", "nn.logsumexp"


def _attention_weights(product: Node) -> Node | None:
  for operand in product.inputs:
    for weights in _upstream(operand, _RESHAPING | {"mul", "div", "select_n"}, 16):
      for logits in _softmax_input(weights):
        scores = [node for node in _upstream(logits, _ADJUSTING) if node.primitive == "dot_general"]
        if scores and weights.equation.outvars[0].aval.ndim >= 2:  # type: ignore[attr-defined]
          return weights
  return None


def advise(nodes: Iterable[Node]) -> list[Advice]:
  found: dict[Any, Advice] = {}
  for node in nodes:
    if node.is_ours:
      continue
    if node.primitive in ("log", "log1p"):
      found.update(
        {(node.source, use): Advice(node.source, what, use) for what, use in _about_log(node)}
      )
    elif node.primitive == "dot_general" and (weights := _attention_weights(node)):
      aval: Any = weights.equation.outvars[0].aval
      size = aval.size * aval.dtype.itemsize
      advice = Advice(
        weights.source, "softmax attention with a T×S array", "nn.dot_product_attention", size
      )
      found.setdefault((weights.source, size), advice)
  return list(found.values())
