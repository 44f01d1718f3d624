"""The linear recurrences in plain JAX, in PyTorch as transformers has them, and in ONNX Runtime."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import torch
from transformers.models.mamba import modeling_mamba
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_next import modeling_qwen3_next

from benchmarks import onnx_peer
from benchmarks.timing import OURS, Contender, jitted
from jax_ext import nn, rnn

OPERATIONS: dict[str, Callable[..., Any]] = {
  "delta": nn.linear_attention,
  "ssd": nn.linear_attention,
  "diagonal": rnn.linear_scan,
  "selective": rnn.selective_scan,
}


@dataclasses.dataclass(frozen=True)
class Shape:
  kind: str
  batch: int
  steps: int
  sizes: tuple[int, ...]  # Those of one sequence's state.

  def __str__(self) -> str:
    return f"{self.kind} {self.batch} × {self.steps}, {' × '.join(map(str, self.sizes))}"

  def inputs(self) -> list[np.ndarray]:
    random, first = np.random.default_rng(0), (self.batch, self.steps)

    def normal(*shape: int) -> np.ndarray:
      return random.standard_normal((*first, *shape), np.float32)

    def uniform(*shape: int) -> np.ndarray:
      return random.random((*first, *shape), np.float32)

    if self.kind == "diagonal":
      return [uniform(*self.sizes), normal(*self.sizes)]
    if self.kind == "selective":
      channels, width = self.sizes
      a = -4 * random.random(self.sizes, np.float32)
      return [normal(channels), uniform(channels) / 10, a, normal(width), normal(width)]
    heads, width, value_width = self.sizes
    query, key = (normal(heads, width) / width**0.5 for _ in "qk")
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    gates = [-uniform(heads) / 10, uniform(heads)][: 1 + (self.kind == "delta")]
    return [query, key, normal(heads, value_width), *gates]

  def flops(self, training: bool) -> float:
    """In the recurrence's multiply-adds, and as many again twice for the backward pass."""
    each = {"delta": 6, "ssd": 4, "diagonal": 2, "selective": 4}[self.kind]
    return (
      each * self.batch * self.steps * np.prod(self.sizes, dtype=float) * (3 if training else 1)
    )


def in_jax(function: Callable[..., Any], arrays: Sequence[Any], cotangent: Any) -> Contender:
  """`function` gives the outputs and the state. With a cotangent, this is a training step."""
  if cotangent is None:
    return Contender(jitted(function, *arrays).run, lambda results: results[:1])

  def step(arrays: Any, cotangent: Any) -> Any:
    y, pullback, _ = jax.vjp(function, *arrays, has_aux=True)
    return y, *pullback(cotangent)

  return jitted(step, arrays, cotangent)


def _scanned(step: Any, state: jax.Array, *series: jax.Array) -> tuple[jax.Array, jax.Array]:
  state, y = jax.lax.scan(lambda s, x: step(s, *x), state, [x.swapaxes(0, 1) for x in series])
  return y.swapaxes(0, 1), state


def _scan_attention(query: Any, key: Any, value: Any, *gates: Any) -> Any:
  def step(state: Any, q: Any, k: Any, v: Any, log_decay: Any, beta: Any = None) -> Any:
    state *= jnp.exp(log_decay)[..., None, None]
    if beta is not None:
      v = beta[..., None] * (v - jnp.einsum("bhkv,bhk->bhv", state, k))
    state += k[..., None] * v[..., None, :]
    return state, jnp.einsum("bhkv,bhk->bhv", state, q * q.shape[-1] ** -0.5)

  state = jnp.zeros((len(key), *key.shape[2:], value.shape[-1]))
  return _scanned(step, state, query, key, value, *gates)


def _scan_selective(x: Any, delta: Any, a: Any, b: Any, c: Any) -> Any:
  def step(state: Any, x: Any, delta: Any, b: Any, c: Any) -> Any:
    state = jnp.exp(delta[..., None] * a) * state + (delta * x)[..., None] * b[:, None]
    return state, jnp.einsum("bdn,bn->bd", state, c)

  return _scanned(step, jnp.zeros((len(x), *a.shape)), x, delta, b, c)


def _scan_diagonal(a: Any, b: Any) -> Any:
  return _scanned(lambda h, a, b: (a * h + b,) * 2, jnp.zeros_like(b[:, 0]), a, b)


def _associative(a: Any, b: Any) -> Any:
  _, y = jax.lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, b), axis=1)
  return y, y[:, -1]


def _torch_function(kind: str) -> Callable[..., torch.Tensor]:
  def delta(query: Any, key: Any, value: Any, log_decay: Any, beta: Any) -> torch.Tensor:
    return modeling_qwen3_next.torch_chunk_gated_delta_rule(query, key, value, log_decay, beta)[0]

  def ssd(query: Any, key: Any, value: Any, log_decay: Any) -> torch.Tensor:
    # Its step sizes scale the values too, so they are taken out again.
    rates, scale = -torch.ones(value.shape[2]), query.shape[-1] ** -0.5
    steps = 1e-30 - log_decay
    return modeling_mamba2.mamba2_chunk_scan(
      value / steps[..., None], steps, rates, key, query * scale, 64
    )

  def selective(x: Any, delta: Any, a: Any, b: Any, c: Any) -> torch.Tensor:
    return modeling_mamba.mamba_selective_scan(x.mT, delta.mT, a, b.mT, c.mT).mT

  return {"delta": delta, "ssd": ssd, "selective": selective}[kind]


def in_torch(kind: str, arrays: Sequence[np.ndarray], cotangent: Any) -> Contender:
  function, training = _torch_function(kind), cotangent is not None
  leaves = [torch.tensor(array, requires_grad=training) for array in arrays]

  def run() -> list[torch.Tensor]:
    y = function(*leaves)
    return [
      y.detach(),
      *(torch.autograd.grad(y, leaves, torch.from_numpy(cotangent)) if training else ()),
    ]

  # The gradient of Mamba-2's decay loses digits to the division above, so only the output is held.
  return Contender(run, lambda results: results[:1])


def in_onnx(**arrays: np.ndarray) -> Contender:
  """Takes the arrays of `nn.linear_attention`, with a key head for each head."""
  shape = arrays["value"].shape
  feed = {name: x if name == "state" else x.reshape(*shape[:2], -1) for name, x in arrays.items()}
  names = [
    name * (name in feed) for name in ("query", "key", "value", "state", "log_decay", "beta")
  ]
  rule = "_".join(["gated"] * ("log_decay" in feed) + ["delta"] * ("beta" in feed)) or "linear"
  options = {"q_num_heads": shape[2], "kv_num_heads": shape[2], "update_rule": rule}
  node = onnx.helper.make_node(
    "LinearAttention", names, ["y", "final"], domain="com.microsoft", **options
  )
  session = onnx_peer.session([node], feed, ["y", "final"])
  return Contender(lambda: session.run(None, feed), lambda results: [results[0].reshape(shape)])


def contenders(shape: Shape, training: bool) -> dict[str, Contender]:
  arrays, kind = shape.inputs(), shape.kind
  like_y = arrays[{"diagonal": 1, "selective": 0}.get(kind, 2)]
  cotangent = np.flip(like_y, 1).copy() if training else None
  loops = {"diagonal": _scan_diagonal, "selective": _scan_selective}
  everyone = {OURS: in_jax(OPERATIONS[kind], arrays, cotangent)}
  # Its gradient keeps a state for every step.
  if not training or shape.flops(False) < 1e9:
    everyone["plain JAX/scan"] = in_jax(loops.get(kind, _scan_attention), arrays, cotangent)
  if kind == "diagonal":
    return everyone | {"plain JAX/associative": in_jax(_associative, arrays, cotangent)}

  def chunked(*arrays: Any) -> Any:
    return OPERATIONS[kind](*arrays, implementation="chunked")

  everyone["plain JAX/chunked"] = in_jax(chunked, arrays, cotangent)
  if kind != "selective" or not training or shape.steps <= 100:  # Its cost grows as the square.
    everyone["PyTorch"] = in_torch(kind, arrays, cotangent)
  if kind != "selective" and not training:
    names = "query", "key", "value", "log_decay", "beta"
    everyone["ONNX Runtime"] = in_onnx(**dict(zip(names, arrays, strict=False)))
  return everyone
