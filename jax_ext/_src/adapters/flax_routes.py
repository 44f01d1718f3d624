"""Flax's own attention and `RNN` layers on our kernels, where the results are the same."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from flax.core.scope import in_filter

# Whole modules, because importing one of them may be what imports Flax, and so this file.
from jax_ext._src.adapters import flax_recurrent, jax_routes
from jax_ext._src.adapters.cell import check_gain
from jax_ext._src.adapters.hooks import Route
from jax_ext._src.attention.options import Options

# What `_attend` reads, or what has no effect without dropout. Any other argument must be None.
_UNDERSTOOD = {"query", "key", "value", "bias", "mask", "dtype", "precision", "is_causal", "module"}
_UNDERSTOOD |= {"dropout_rate", "deterministic", "dropout_rng", "broadcast_dropout"}
_UNDERSTOOD |= {"promote_dtype", "force_fp32_for_softmax"}


def _attend(given: dict[str, Any]) -> jax.Array:
  if given.get("dropout_rate") and not given.get("deterministic"):
    raise ValueError("dropout is on, and ours would drop other weights")
  if given.get("module") is not None:
    raise ValueError("the weights are sown")
  for name, argument in given.items():
    if name not in _UNDERSTOOD and argument is not None:
      raise ValueError(f"{name} is given")
  promote = given.get("promote_dtype", nnx.nn.dtypes.promote_dtype)
  heads = given["query"], given["key"], given["value"]
  query, key, value = promote(heads, dtype=given.get("dtype"))
  bias, mask = given.get("bias"), given.get("mask")
  if any(x is not None and jnp.ndim(x) > query.ndim for x in (bias, mask)):
    raise ValueError("the mask or the bias has more axes than the query")
  options = Options(
    bias=bias,
    mask=None if mask is None else jnp.asarray(mask).astype(bool),
    is_causal=given.get("is_causal", False),
    precision=given.get("precision"),
  )
  output = jax_routes.attend(query, key, value, options)
  widens = given.get("force_fp32_for_softmax") and output.dtype.itemsize < 4
  return output.astype(jnp.float32) if widens else output


def _attention_route(library: Any) -> Route:
  # The layer's default is Flax's own function, even if a program has rebound the public name.
  function = (
    inspect.signature(library.MultiHeadAttention.__init__).parameters["attention_fn"].default
  )
  name = f"{library.__name__}.dot_product_attention"
  signature = inspect.signature(function)
  return Route(name, lambda *a, **named: _attend(signature.bind(*a, **named).arguments), function)


def _recur(adapter: Any, layer: Any, inputs: Any, options: dict[str, Any]) -> Any:
  """Calls the adapter's method on Flax's layer, with Flax's reading of lengths outside `1..T`."""
  call, cell = inspect.unwrap(adapter.__call__), layer.cell
  if isinstance(units := getattr(cell, "hidden_features", getattr(cell, "features", None)), int):
    check_gain(inputs, units)
  if (lengths := options.pop("seq_lengths", None)) is None:
    return call(layer, inputs, **options)
  return_carry, time_major, reverse, keep_order = (
    getattr(layer, name) if options.get(name) is None else options[name]
    for name in ("return_carry", "time_major", "reverse", "keep_order")
  )
  if return_carry:
    if inputs.ndim != 3:
      raise ValueError("the carry at seq_lengths is wanted, and there is not one batch axis")
    options["seq_lengths"] = jnp.arange(1, inputs.shape[0 if time_major else 1] + 1)[lengths - 1]

  def flipped(x: jax.Array) -> jax.Array:
    return linen.recurrent.flip_sequences(x, lengths, inputs.ndim - 2, time_major)

  # A GRU's carry is one of its outputs, which saves the adapter's second run.
  picks = return_carry and isinstance(cell, (linen.GRUCell, nnx.GRUCell))
  options |= {"reverse": False, "return_carry": return_carry and not picks}
  results = call(layer, flipped(inputs) if reverse else inputs, **options)
  if picks:
    by_step = results if time_major else results.swapaxes(0, 1)
    results = by_step[options["seq_lengths"] - 1, jnp.arange(by_step.shape[1])], results
  if not (reverse and keep_order):
    return results
  return (results[0], flipped(results[1])) if return_carry else flipped(results)


def _linen_rnn(layer: Any, inputs: Any, **options: Any) -> Any:
  if linen.module._global_interceptor_stack or any(linen.module._context.capture_stack[-1:]):
    raise ValueError("the cell's calls are intercepted or captured")
  shared = in_filter(layer.variable_broadcast, "params") and not layer.split_rngs.get("params")
  if layer.variable_axes or not shared:
    raise ValueError("the layer has variables for each step")
  return _recur(flax_recurrent.LinenRNN, layer, inputs, options)


def _nnx_rnn(layer: Any, inputs: Any, **options: Any) -> Any:
  if list(layer.state_axes.items()) != [(..., nnx.Carry)] or layer.broadcast_rngs is not None:
    raise ValueError("state_axes or broadcast_rngs is given")
  plain = jax.lax.dot_general, nnx.nn.dtypes.promote_dtype, None, None
  dense = {name: x for name, x in vars(layer.cell).items() if isinstance(x, nnx.Linear)}
  for name, x in dense.items():
    settings = x.dot_general, x.promote_dtype, x.precision, x.preferred_element_type
    if settings != plain or x.dtype != getattr(layer.cell, "dtype", None):
      raise ValueError(f"cell.{name} has a product or a type of its own")
  if "ii" in dense and any(x.use_bias != name.startswith("h") for name, x in dense.items()):
    raise ValueError("the cell's gates have other biases than Flax gives them")
  nodes = (node for _, node in nnx.iter_graph([layer, options.get("rngs")]))
  counts = [(node, node.get_value()) for node in nodes if isinstance(node, nnx.RngCount)]
  try:
    return _recur(flax_recurrent.NnxRNN, layer, inputs, options)
  except Exception:
    for count, before in counts:  # Flax's own code must draw the keys that it would have.
      if count.get_value() is not before:
        count.set_value(before)
    raise


def routes() -> list[Route]:
  return [
    _attention_route(linen),
    _attention_route(nnx),
    # Linen wraps each method in one that sets the module up, and its transforms hold that.
    Route("flax.linen.RNN", _linen_rnn, inspect.unwrap(linen.RNN.__call__)),
    Route("flax.nnx.RNN", _nnx_rnn, nnx.RNN, "__call__"),
  ]
