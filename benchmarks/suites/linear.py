"""The linear recurrences beside their peers: named shapes, a seeded sweep, growth and memory."""

import functools
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from benchmarks import peers, report, timing
from benchmarks.progress import progress
from benchmarks.settings import Settings
from benchmarks.suites import memory
from benchmarks.timing import Contender
from benchmarks.workloads import linear_recurrence, stage
from benchmarks.workloads.linear_recurrence import Convolution, LinearRecurrence


def _sweep() -> Iterator[LinearRecurrence]:
  pick = random.Random(0).choice
  for steps in (3, 20, 77, 300):
    for kind in ("delta", "ssd"):
      state_shape = pick((1, 3, 8)), pick((8, 24, 64, 100)), pick((5, 32, 65))
      yield LinearRecurrence(kind, pick((1, 3, 7)), steps, state_shape)
    yield LinearRecurrence("diagonal", pick((1, 7, 100)), steps, (pick((1, 6, 50, 300)),))
    yield LinearRecurrence(
      "selective", pick((1, 3, 7)), steps, (pick((5, 40, 200)), pick((1, 4, 16, 50)))
    )


def _compare(
  title: str, shapes: Sequence[LinearRecurrence], training: bool, settings: Settings
) -> report.Comparison:
  workloads = [replace(shape, training=training) for shape in shapes]
  return report.Comparison(title, [peers.measure(x, settings) for x in progress(workloads, title)])


def _copy(shape: LinearRecurrence | Convolution) -> Contender:
  """Reads and writes arrays of the same sizes. Large results cost anyone page faults."""
  arrays = jax.tree.leaves(shape.inputs())
  sequences = [array for array in arrays if array.shape[1:2] == (shape.steps,)]
  results = shape.ours().run()
  written = [each for each in jax.tree.leaves(results) if each.shape[1:2] == (shape.steps,)]

  def copy(*sequences: jax.Array) -> list[jax.Array]:
    return [
      functools.reduce(jnp.add, [x for x in sequences if x.shape == like.shape], 1.0 + index)
      for index, like in enumerate(written)
    ]

  return timing.jitted(copy, *sequences)


def _growth(shape: LinearRecurrence | Convolution, settings: Settings) -> list[str]:
  long = replace(shape, steps=10 * shape.steps)
  contenders = {"short": shape.ours(), "long": long.ours()}
  contenders |= {"short copy": _copy(shape), "long copy": _copy(long)}
  seconds = timing.race(contenders, settings, None)
  ours, copy = (seconds[f"long{each}"] / seconds[f"short{each}"] for each in ("", " copy"))
  name = f"{getattr(shape, 'kind', 'convolution')}, {stage(shape.training)}"
  return [name, f"{ours:.1f}×", f"{copy:.1f}×", f"{ours / copy:.2f}×"]


def tables(settings: Settings) -> Iterator[str | report.Comparison]:
  named = settings.pick(linear_recurrence.NAMED, linear_recurrence.TINY)
  for training in (False, True):
    # Compiling the gradients is most of a tiny run.
    shapes = named[:1] if settings.tiny and training else named
    yield _compare(f"linear recurrences, {stage(training)}", shapes, training, settings)
  one_step = settings.pick(linear_recurrence.ONE_STEP, (replace(named[2], steps=1),))
  yield _compare("one step", one_step, False, settings)

  settings, drawn = settings.for_sweeps(), list(_sweep())
  drawn = settings.pick(drawn, drawn[2:3])
  for training in (False, True):
    yield _compare(f"the sweep, {stage(training)}", drawn, training, settings)

  grown = [*(replace(shape, batch=1) for shape in named), linear_recurrence.CONVOLUTION]
  lines = [
    _growth(replace(shape, training=training), settings)
    for shape in settings.pick(grown, grown[2:3])
    for training in (False, True)
  ]
  header = ["time for ten times the steps", "jax_ext", "a plain copy", "ours over the copy's"]
  yield report.markdown(header, lines)

  shape = settings.pick(linear_recurrence.CONVOLUTION, linear_recurrence.TINY_CONVOLUTION)
  yield report.Comparison(
    f"convolution of 1 × {shape.steps}, {shape.channels} by {shape.taps} taps",
    [
      peers.measure(replace(shape, training=training), settings, in_mean=False)
      for training in (False, True)
    ],
  )
  rise = memory.in_fresh_process(memory.delta_rule_overhead, named[0].steps)
  yield f"Training the delta shape takes {rise:.0f} MiB beyond its inputs and gradients."
