"""The policy of examples/recurrent_policy.py, on our ScannedRNN and on Flax's own scan."""

import functools
import pathlib
import runpy
import types
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from benchmarks import cliffs, report, timing

_PATH = pathlib.Path(__file__).parent.parent / "examples" / "recurrent_policy.py"


def tables(rounds: int) -> Iterator[str]:
  example, key = types.SimpleNamespace(**runpy.run_path(str(_PATH))), jax.random.key(0)
  policies = example.Policy(), example.Policy(example.StockRNN)
  h, games = jnp.zeros((example.GAMES, example.WIDTH)), example.new_games(key)
  variables = policies[0].init(key, h, example.observe(games, key)[None], games.fresh[None])
  past = example.rollout(policies[0], variables, h, games, key)[1]
  learning = variables, example.OPTIMIZER.init(variables), h, past
  rows = {"rollout": (example.rollout, (), (variables, h, games, key))}
  for count in (4, 1):
    rows[f"update, {example.GAMES // count} games at a time"] = example.update, (count,), learning
  lines = []
  for name, (function, settings, arrays) in rows.items():
    ways = [timing.jitted(functools.partial(function, p, *settings), *arrays) for p in policies]
    for way in ways:
      way.run()
    ours, stock = cliffs.seconds(ways, 3 * rounds)
    lines.append([name, *map(report.milliseconds, (ours, stock)), f"{stock / ours:.2f}×"])
  yield report.markdown(["recurrent policy, ms", "ScannedRNN", "Flax's scan", "speed-up"], lines)
