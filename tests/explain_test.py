"""`jax_ext.explain`: fused calls, counts, and advice with no false alarms."""

import functools
import inspect

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import jax_ext
from jax_ext import nn, rnn
from tests.support import activation_oracle, harness

HEADS = jax.ShapeDtypeStruct((2, 4096, 4, 64), jnp.float32)
MATRIX = jax.ShapeDtypeStruct((128, 16), jnp.float32)
LAYER = rnn.GRU(64, 8)


def line_of(function, offset=0):
  return f"{function.__code__.co_filename}:{inspect.getsourcelines(function)[1] + offset}"


def model(x):
  with jax.named_scope("first"):
    x = nn.dot_product_attention(x, x, x, is_causal=True)
  x = nn.dot_product_attention(x, x, x, is_causal=True)
  weights = jnp.ones(LAYER.num_params)
  return jax.lax.scan(lambda c, x: (c, LAYER(weights, x)[0]), 0, x)[1].sum()


def by_hand(softmax, x):
  logits = jnp.where(jnp.tri(len(x), dtype=bool), jnp.einsum("th,sh->ts", x, x) / 4, -1e9)
  return softmax(logits) @ x


def lstm_step(w, state, x, sigmoid=jax.nn.sigmoid, tanh=jnp.tanh, normalise=lambda x: x):
  h, c = state
  i, f, g, o = jnp.split(normalise(x @ w[:16, :64] + h @ w[16:32, :64] + 1), 4, -1)
  c = sigmoid(f) * c + sigmoid(i) * tanh(g)
  h = sigmoid(o) * tanh(c)
  return (h, c), h


def gru_step(w, state, x, reset_after=True):
  h = jnp.where(x[0] > 0, 0, state[0])
  r, z = jnp.split(nn.sigmoid(jnp.concatenate([x, h]) @ w[:32, :32]), 2)
  n = nn.tanh(x + (r * (h @ w[:16, :16]) if reset_after else (r * h) @ w[:16, :16]))
  return (n + z * (h - n), state[1]), h


def scanned(step, x):
  return jax.lax.scan(functools.partial(step, jnp.tile(x, 4)), (x[0], x[1]), x)[1].sum()


class CallsTest(harness.TestCase):
  def test_each_call_has_its_own_place_and_cost(self):
    report = jax_ext.explain(jax.jit(model), HEADS, platform="cpu")
    first, second, recurrent = report.calls
    self.assertEqual([call.source for call in report.calls], [line_of(model, i) for i in (2, 3, 5)])
    self.assertEqual((first.name_stack, second.name_stack), ("first", ""))
    self.assertEqual((first.backend, first.declined, first.saved_bytes), ("cpu", {}, 0))
    self.assertEqual(first.shapes["query"], "f32[2,4096,4,64]")
    self.assertEqual(first.flops, 2 * 4 * (4096 * 4097 / 2) * 4 * 64)
    self.assertEqual((recurrent.flops, recurrent.repeats), (2 * 4096 * 4 * 24 * 72, 2))
    self.assertEqual(report.primitives["jax_ext_forward"], 3)
    self.assertEqual(report.primitives_by_source[line_of(model, 3)]["jax_ext_forward"], 1)
    self.assertRegex(str(report), r"attention forward +first +explain_test.py:\d+ +cpu +17.18 G")

  def test_another_platform_and_the_backward_pass(self):
    heads = jax.ShapeDtypeStruct((20, *HEADS.shape[1:]), jnp.float32)
    calls = jax_ext.explain(jax.grad(model), heads, platform="rocm").calls
    self.assertEqual([call.stage for call in calls], ["forward"] * 3 + ["backward"] * 3)
    self.assertEqual([call.backend for call in calls[:3]], ["blockwise", "blockwise", "xla"])
    self.assertIn("this program is for rocm", calls[0].declined["cpu"])
    self.assertEqual(calls[0].saved_bytes, 4 * 20 * 4096 * 4 * (64 + 2))
    self.assertEqual(calls[-1].flops, 2.5 * calls[0].flops)
    with self.assertRaisesRegex(ValueError, "^platform: .*got 'gpu'"):
      jax_ext.explain(model, HEADS, platform="gpu")


class AdviceTest(harness.TestCase):
  @parameterized.parameters(
    (lambda x: jnp.log(jax.nn.softmax(x)), "nn.log_softmax"),
    (lambda x: jnp.log(nn.softmax(x) + 1e-9), "nn.log_softmax"),
    (lambda x: jnp.log(jax.nn.sigmoid(x)), "nn.log_sigmoid"),
    (lambda x: jnp.log(1 - nn.sigmoid(x)), "nn.log_sigmoid"),
    (lambda x: jnp.log(1 / (1 + jnp.exp(-x))), "nn.log_sigmoid"),
    (lambda x: jnp.log(jnp.exp(x).sum(-1, keepdims=True)), "nn.logsumexp"),
    (lambda x: jnp.log(jnp.exp(x) + 1), "nn.softplus"),
    (lambda x: jax.lax.map(lambda row: jnp.log1p(jnp.exp(row)), x), "nn.softplus"),
  )
  def test_unstable_spellings(self, function, use):
    for form in (function, jax.jit(jax.grad(lambda x: function(x).sum()))):
      advice = jax_ext.explain(form, MATRIX).advice
      self.assertEqual([(each.source, each.use) for each in advice], [(line_of(function), use)])

  @parameterized.parameters(
    jax.nn.softmax, nn.softmax, lambda x: (e := jnp.exp(x)) / e.sum(-1)[:, None]
  )
  def test_attention_by_hand(self, softmax):
    report = jax_ext.explain(functools.partial(by_hand, softmax), MATRIX)
    self.assertEqual(
      [(a.use, a.bytes) for a in report.advice], [("nn.dot_product_attention", 4 * 128**2)]
    )
    self.assertRegex(str(report), r"explain_test.py:\d+ +softmax attention .* 64 KiB")

  @parameterized.parameters(
    (lstm_step, {}, "LSTM", 4),
    (lstm_step, {"sigmoid": nn.sigmoid, "tanh": nn.tanh}, "LSTM", 4),
    (gru_step, {}, "GRU", 3),
    (gru_step, {"reset_after": False}, "GRU", 3),
  )
  def test_a_recurrent_scan(self, step, options, cell, line):
    function = functools.partial(scanned, functools.partial(step, **options))
    for form in (function, jax.jit(jax.grad(function))):
      advice = jax_ext.explain(form, MATRIX).advice
      self.assertEqual([(a.source, a.use) for a in advice], [(line_of(step, line), f"rnn.{cell}")])

  def test_what_is_not_a_recurrent_scan(self):
    def layers(x):  # One step through a stack, with weights for each layer.
      def layer(h, own):
        return lstm_step(own[0], (own[1], own[1]), h)[1], None

      return jax.lax.scan(layer, x[0], (jnp.stack([jnp.tile(x, 4)] * 3), x[:3]))

    ours = rnn.LSTM(16, 4, implementation="xla")
    for function in (
      layers,
      lambda x: lstm_step(jnp.tile(x, 4), (x[0], x[1]), x[2]),
      lambda x: scanned(functools.partial(lstm_step, normalise=jax.nn.standardize), x),
      lambda x: scanned(functools.partial(lstm_step, sigmoid=jax.nn.hard_sigmoid), x),
      lambda x: ours(jnp.ones(ours.num_params), x[None]),
    ):
      self.assertEmpty(jax_ext.explain(function, MATRIX).advice)

  def test_no_false_alarms(self):
    names = [*activation_oracle.DEFINITIONS, "softmax", "log_softmax", "logsumexp", "logmeanexp"]
    functions = [activation_oracle.function_in(m, name) for m in (nn, jax.nn) for name in names]
    functions += [
      lambda x: nn.dot_product_attention(
        *[x[None]] * 3, implementation="xla", return_residual=True
      )[1],
      lambda x: jnp.log(jnp.exp(x - x.max()).sum()),
      lambda x: jnp.log1p(jnp.exp(-jnp.abs(x))),
      lambda x: nn.softmax(x).T @ x,
    ]
    for function in functions:
      for form in (function, jax.grad(lambda x, f=function: f(x).sum())):
        self.assertEmpty(jax_ext.explain(form, MATRIX).advice)


if __name__ == "__main__":
  absltest.main()
