"""Finds unfused attention, recurrent scans and unstable spellings in a traced program."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jax_ext._src.explain.graph import Node

_RESHAPING = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze"}
_RESHAPING |= {"stop_gradient", "transpose", "sharding_constraint", "pvary", "name"}
# What may lie between attention's products and its softmax: scales, biases, masks, caps, dropout.
_ADJUSTING = _RESHAPING | {"add", "sub", "mul", "div", "select_n", "tanh", "max", "min"}
# What may lie between a recurrent cell's products and its gates.
_GATHERING = _RESHAPING | {"add", "split", "slice"}

# What to write instead, by the framework's file that made the attention or the cell.
_ATTENTION_ADVICE = {
  "flax/linen/attention.py": "attention_fn=jax_ext.flax.attention_fn",
  "flax/nnx/nn/attention.py": "attention_fn=jax_ext.flax.attention_fn",
  "keras/src/layers/attention/multi_head_attention.py": "jax_ext.patch()",
  "keras/src/layers/attention/grouped_query_attention.py": "jax_ext.patch()",
  "equinox/nn/_attention.py": "jax_ext.equinox.MultiheadAttention for eqx.nn.MultiheadAttention",
}
_RECURRENT_ADVICE = {
  "flax/linen/recurrent.py": "jax_ext.flax.LinenRNN(cell) for linen.RNN or the scan",
  "flax/nnx/nn/recurrent.py": "jax_ext.flax.NnxRNN(cell) for nnx.RNN or the scan",
  "keras/src/backend/jax/rnn.py": "jax_ext.keras.{0} for keras.layers.{0}",
  "equinox/nn/_rnn.py": "jax_ext.equinox.RNN(cell) for the scan",
}


@dataclasses.dataclass(frozen=True)
class Advice:
  """Code that has a faster or more accurate form, in a :class:`.Report`.

  Attributes:
    source: the file and line.
    found: what it computes there.
    use: what to call instead.
    bytes: for attention, the size of its T × S array; otherwise None.
  """

  source: str
  found: str
  use: str
  bytes: int | None = None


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


def _terms(value: Any, primitive: str) -> list[tuple[Any, Any]]:
  """The two operands in both orders, if the value comes from that primitive."""
  node = _made_by(value, primitive)
  return [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])] if node else []


def _is_kept(value: Any) -> bool:
  """Whether it is a scan's state or a weight that all steps share, perhaps masked or cut up."""
  through = _RESHAPING | {"select_n", "mul", "slice", "split", "concatenate"}
  return any(node.primitive == "scan" for node in _upstream(value, through))


def _is_recurrent(value: Any) -> bool:
  """Whether it is a sum that has a matrix product of a scan's state in it."""
  products = (node for node in _upstream(value, _GATHERING) if node.primitive == "dot_general")
  return any(not node.is_ours and all(map(_is_kept, node.inputs)) for node in products)


def _argument(value: Any, function: str, primitive: str) -> Any:
  if node := _is_result_of(value, function):
    return node.result_of[1]
  return node.inputs[0] if (node := _made_by(value, primitive)) else None


def _is_gate(value: Any) -> bool:
  wholes = _upstream(value, {"split", "slice"})  # One sigmoid may serve several gates.
  return any(_is_recurrent(_argument(whole, "sigmoid", "logistic")) for whole in wholes)


def _gated(value: Any) -> list[Any]:
  """What a recurrent gate multiplies, if the value is such a product."""
  return [x for gate, x in _terms(value, "mul") if _is_gate(gate)]


def _cell(inside_tanh: Any) -> str | None:
  """Each cell has a tanh that no other has: of its new memory, or of its reset state."""
  for kept, written in _terms(inside_tanh, "add"):
    candidates = (_argument(x, "tanh", "tanh") for x in _gated(written))
    if any(map(_is_kept, _gated(kept))) and any(map(_is_recurrent, candidates)):
      return "LSTM"
  for node in _upstream(inside_tanh, _GATHERING):
    before = node.inputs if node.primitive == "dot_general" else []
    if any(map(_is_recurrent, _gated(node))) or any(_is_kept(x) for y in before for x in _gated(y)):
      return "GRU"
  return None


def _in_its_framework(node: Node, advice: dict[str, str], otherwise: str) -> str:
  return next((advice[file] for file in node.framework_files if file in advice), otherwise)


def advise(nodes: Iterable[Node]) -> list[Advice]:
  found: dict[Any, Advice] = {}
  for node in list(nodes):  # A node learns whose result it is after it has been yielded.
    if node.repeats != 1 and (cell := _cell(_argument(node, "tanh", "tanh"))):
      use = _in_its_framework(node, _RECURRENT_ADVICE, "rnn.{0}").format(cell)
      found.setdefault((node.source, use), Advice(node.source, f"a scan over {cell} steps", use))
    if node.is_ours:
      continue
    if node.primitive in ("log", "log1p"):
      found.update(
        {(node.source, use): Advice(node.source, what, use) for what, use in _about_log(node)}
      )
    elif node.primitive == "dot_general" and (weights := _attention_weights(node)):
      aval: Any = weights.equation.outvars[0].aval
      size = aval.size * aval.dtype.itemsize
      use = _in_its_framework(weights, _ATTENTION_ADVICE, "nn.dot_product_attention")
      advice = Advice(weights.source, "softmax attention with a T×S array", use, size)
      found.setdefault((weights.source, size), advice)
  return list(found.values())
