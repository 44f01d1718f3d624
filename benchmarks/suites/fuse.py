"""Code under `jax_ext.fuse` or the patch, beside the same code without, and a swap by hand."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from flax import linen

import jax_ext
import jax_ext.flax
from benchmarks import report, timing
from benchmarks.progress import progress
from benchmarks.settings import Settings
from benchmarks.timing import Contender, PyTree
from benchmarks.workloads import cells, stage, written

_HEADER = ["as written", "fused", "by hand", "speed-up", "time over that by hand"]


def _line(
  name: str, contenders: list[Contender], settings: Settings, agree: int = 3, apart: bool = True
) -> list[str]:
  """Of the code as written, fused and swapped by hand. The first `agree` have equal results."""
  timing.check_agreement(dict(zip(_HEADER, contenders[:agree], strict=False)), 1e-3)
  contenders[-1].run()  # So that it is compiled.
  rounds, seconds = settings.rounds, settings.pick(0.3 * settings.rounds, 0)
  # Attention as written would push the others' arrays out of the cache, so it goes by itself. That
  # keeps its own arrays warm, which would distort a close race.
  calls = timing.alternate(contenders[:1], rounds, seconds / 3) if apart else []
  calls += timing.alternate(contenders[len(calls) :], 2 * rounds, seconds)
  times = list(map(statistics.median, calls))
  plain, fused, by_hand = times
  return [name, *map(report.milliseconds, times), f"{plain / fused:.2f}×", f"{fused / by_hand:.2f}"]


def _attention_line(name: str, training: bool, settings: Settings) -> list[str]:
  form = written.FORMS[name]
  form = settings.pick(form, form._replace(sizes=(1, 128, 128, 4, 4, 8)))
  arrays, valid = form.inputs()

  def contender(attend: written.Attend) -> Contender:
    def run(valid: jax.Array, *heads: jax.Array) -> PyTree:
      output, pullback = jax.vjp(lambda *heads: attend(*heads, valid), *heads[:3])
      return (output, *pullback(heads[3])) if training else output

    def forward(valid: jax.Array, *heads: jax.Array) -> jax.Array:
      return attend(*heads[:3], valid)

    return timing.jitted(run if training else forward, valid, *arrays)

  functions = form.written, jax_ext.fuse(form.written), form.by_hand
  label = f"{name}, {stage(training)}"
  return _line(label, list(map(contender, functions)), settings, 2 if name == "dropout" else 3)


def _loop_line(cell: str, training: bool, settings: Settings) -> list[str]:
  loop = cells.CellLoop(cell, *settings.pick((16, 128, 128), (4, 16, 64)), training)
  step = cells.CELLS[cell].step

  def scan(params: PyTree, state: PyTree, inputs: PyTree) -> jax.Array:
    time_first = jax.tree.map(lambda array: array.swapaxes(0, 1), inputs)
    return jax.lax.scan(functools.partial(step, params), state, time_first)[1].swapaxes(0, 1)

  programs = (loop.program(each, time_first=False) for each in (scan, jax_ext.fuse(scan)))
  contenders = [timing.jitted(run, *arguments) for run, arguments in programs]
  return _line(f"{cell} in a scan, {stage(training)}", [*contenders, loop.ours()], settings)


def _patch_line(
  name: str,
  stock: linen.Module,
  adapted: linen.Module,
  x: np.ndarray,
  settings: Settings,
  training: bool = True,
) -> list[str]:
  variables = jax.jit(stock.init)(jax.random.key(0), x)

  def contender(layer: linen.Module) -> Contender:
    def gradients(*arrays: PyTree) -> PyTree:
      output, pullback = jax.vjp(layer.apply, *arrays)
      return pullback(output)[::-1]

    compiled = (
      jax.jit(gradients if training else functools.partial(layer.apply))
      .lower(variables, x)
      .compile()
    )
    arguments = jax.device_put((variables, x))
    return Contender(lambda: jax.block_until_ready(compiled(*arguments))).first_result()

  with jax_ext.patch():
    patched = contender(stock)
  contenders = [contender(stock), patched, contender(adapted)]
  return _line(f"patched {name}, {stage(training)}", contenders, settings, apart=False)


def _patch_lines(settings: Settings) -> Iterator[list[str]]:
  normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
  for kind in settings.pick((linen.OptimizedLSTMCell, linen.GRUCell), ()):
    layers = linen.RNN(kind(256)), jax_ext.flax.LinenRNN(kind(256))
    yield _patch_line(f"Linen {kind.__name__}", *layers, normal((32, 128, 256)), settings)
  # With so few steps, copies of the weights cost as much as the products.
  for kind in settings.pick((linen.OptimizedLSTMCell, linen.LSTMCell), ()):
    layers = linen.RNN(kind(1024)), jax_ext.flax.LinenRNN(kind(1024))
    name, x = f"Linen {kind.__name__} of 1,024 units, 128 × 2", normal((128, 2, 1024))
    yield from (_patch_line(name, *layers, x, settings, training) for training in (False, True))
  stock = linen.MultiHeadAttention(4)
  adapted = dataclasses.replace(stock, attention_fn=jax_ext.flax.attention_fn)
  x = normal(settings.pick((2, 1024, 256), (1, 8, 8)))
  yield _patch_line("Linen attention", stock, adapted, x, settings)


def _loss(params: PyTree, tokens: jax.Array) -> jax.Array:
  return written.transformer_loss(params["embedding"], params["layers"], tokens)


def _whole_model(settings: Settings) -> str:
  layers, width, vocabulary, length = settings.pick((12, 768, 50257, 1024), (1, 64, 50, 128))
  random = np.random.default_rng(0)
  shapes = written.transformer_shapes(layers, width, vocabulary)
  params = jax.tree.map(
    lambda x: jax.device_put(0.02 * random.standard_normal(x.shape, np.float32)), shapes
  )
  tokens = random.integers(vocabulary, size=(1, length + 1))
  steps = {
    name: timing.jitted(jax.value_and_grad(loss), params, tokens).first_result()
    for name, loss in (("plain", _loss), ("fused", jax_ext.fuse(_loss)))
  }
  plain, fused = timing.race(steps, settings.for_sweeps()).values()
  line = [
    f"GPT-2's size, {length:,} tokens",
    *map(report.milliseconds, (plain, fused)),
    f"{plain / fused:.2f}×",
  ]
  return report.markdown(["training step, ms", *_HEADER[:2], "speed-up"], [line])


def _tracing_seconds(function: Callable[..., PyTree], layers: int) -> float:
  arguments = written.transformer_shapes(layers, 128, 100), jax.ShapeDtypeStruct((1, 257), "int32")
  jax.clear_caches()
  start = time.perf_counter()
  jax.jit(function).trace(*arguments)
  return time.perf_counter() - start


def _tracing(settings: Settings) -> str:
  lines = []
  for layers in settings.pick((1, 10, 100), (1,)):
    line = [str(layers)]
    for transform in (lambda f: f, jax.grad):
      pair = transform(_loss), transform(jax_ext.fuse(_loss))
      runs = [[_tracing_seconds(f, layers) for f in pair] for _ in range(min(settings.rounds, 3))]
      line += [report.milliseconds(seconds) for seconds in np.median(runs, 0)]
    lines.append(line)
  header = ["ms to trace, by layers", "as written", "fused", "its gradient", "fused"]
  return report.markdown(header, lines)


def _long_sequence(settings: Settings) -> str:
  length = settings.pick(16384, 256)
  x = jax.ShapeDtypeStruct((1, length, 8, 64), np.float32)
  sizes = []
  for attend in (written.causal, jax_ext.fuse(written.causal), written.FORMS["causal"].by_hand):
    gradient = jax.grad(lambda *heads, f=attend: (f(*heads, None) ** 2).sum(), (0, 1, 2))
    memory = jax.jit(gradient).lower(x, x, x).compile().memory_analysis()
    sizes.append(f"{memory.temp_size_in_bytes / 2**20:,.0f}")
  return report.markdown(
    ["temporary MiB in training", *_HEADER[:3]], [[f"causal, {length:,} tokens", *sizes]]
  )


def tables(settings: Settings) -> Iterator[str]:
  lines = []
  for name in progress(settings.pick(list(written.FORMS), ["added mask"]), "fuse"):
    stages = (False,) if name == "decoding" else settings.pick((False, True), (True,))
    lines += [_attention_line(name, training, settings) for training in stages]
  for cell in settings.pick(["LSTM", "GRU with resets"], ["LSTM"]):
    lines += [
      _loop_line(cell, training, settings) for training in settings.pick((False, True), (False,))
    ]
  yield report.markdown(["ms", *_HEADER], [*lines, *_patch_lines(settings)])
  yield _whole_model(settings)
  yield _long_sequence(settings)
  yield _tracing(settings)
