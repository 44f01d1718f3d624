"""Properties of the CPU kernels, on every instruction set and with several numbers of threads.

JAX_EXT_TEST_CASES sets how many cases are held to the oracle. The invariants get fewer.
"""

import collections
import dataclasses
import os

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from hypothesis import strategies as st

from jax_ext import nn
from tests.support import harness, strategies
from tests.support.strategies import SEEDS

CASES = int(os.environ.get("JAX_EXT_TEST_CASES", 480))
FAMILY = 8  # Cases for each compiled program.
THREADS = 1, 2, 3, 64
WIDE = st.sampled_from([np.float32, np.float64])
MACHINES = st.tuples(st.sampled_from(harness.distinct_instruction_sets()), st.sampled_from(THREADS))


def given(examples, *drawn):
  settings = hypothesis.settings(
    max_examples=examples,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    phases=[hypothesis.Phase.generate],  # Shrinking would compile hundreds of programs.
  )
  return lambda test: settings(hypothesis.given(*drawn)(test))


def invariant(*drawn):
  return given(12 + CASES // 200, *drawn)


def on(machine, function, *arguments):
  with harness.instruction_set(machine[0]), harness.thread_count(machine[1]), jax.enable_x64():
    return jax.block_until_ready(function(*arguments))


def rounding(dtype):
  return float(jnp.finfo(dtype).eps) / 2


def errors(actual, plain, exact):
  """Our error, the plain implementation's, and one rounding, over the array's size or 1."""
  finite = np.isfinite(exact)
  np.testing.assert_array_equal(np.float64(actual)[~finite], exact[~finite])
  size = np.abs(exact[finite]).max(initial=0)
  found = (np.asarray(x, actual.dtype).astype(exact.dtype)[finite] for x in (actual, plain))
  largest = [np.abs(x - exact[finite]).max(initial=0) for x in found]
  return np.float64([*largest, rounding(actual.dtype) * size]) / float(max(size, 1))


class AccuracyTest(harness.TestCase):
  """The rule: our error is at most twice the plain implementation's, plus one rounding.

  It is held on the mean over the cases, for each type, pass and instruction set. On a small array
  the plain error may be tiny by luck, so a single family is allowed LUCK more roundings of the type
  computed in.
  """

  LUCK = 64

  def assert_accurate(self, families):
    seen, excesses = collections.defaultdict(list), []
    if rounding(np.float64) == np.finfo(np.longdouble).eps / 2:  # As on Apple silicon and Windows.
      families = families.filter(lambda family: family.dtype != np.float64)

    @given(CASES // FAMILY // 2, families, SEEDS)
    def check(family, first_seed):
      narrow, wide = (
        (np.float64, np.longdouble) if family.dtype == np.float64 else (np.float32, np.float64)
      )
      run, own = family(first_seed).compile("cpu"), collections.defaultdict(list)
      for seed in range(first_seed, first_seed + FAMILY):
        case = family(seed)
        answers = case.expected(narrow), case.expected(wide)
        for name in harness.distinct_instruction_sets():
          ours = on((name, THREADS[seed % len(THREADS)]), run, case)
          for path, found in jax.tree.leaves_with_path(jax.tree.map(errors, ours, *answers)):
            own[name, jax.tree_util.keystr(path)].append(found)
            seen[name, path[0].key, np.dtype(family.dtype).name].append(found)
      for label, found in own.items():
        error, plain, once = np.max(found, 0)
        excesses.append((error - 2 * plain - once) / rounding(narrow))
        self.assertLessEqual(excesses[-1], self.LUCK, label)

    check()
    for label, found in seen.items():
      error, plain, once = np.mean(found, 0)
      self.assertLessEqual(error, 2 * plain + once, label)
    error, plain, once = np.concatenate(list(seen.values())).T
    print(f"{np.mean(error <= 2 * plain + once):.1%} of {len(error)} arrays keep the rule alone.")
    print(f"The worst family exceeds it by {max(excesses):.1f} roundings.")

  def test_attention(self):
    self.assert_accurate(strategies.attention())

  def test_gradients_that_sum_over_keys(self):
    """They cancel, and must not be left with the rounding of each row's mean."""
    traced = frozenset({"bias", "offset", "slopes"})
    family = strategies.AttentionFamily(
      (1, 4, 7, 1, 1, 1, 64), np.float32, {}, traced, (0, 0, 1, 0)
    )
    run, found = family(0).compile("cpu"), []
    for case in map(family, range(100)):
      case.arrays["query_offset"] += 1000
      answers = run(case), case.expected(np.float32), case.expected(np.float64)
      gradients = jax.tree.map(errors, *(answer["gradients"] for answer in answers))
      found.append([gradients["bias"], gradients["alibi_slopes"]])
    for error, plain, once in np.mean(found, 0):
      self.assertLessEqual(error, 2 * plain + once)

  def test_recurrent(self):
    self.assert_accurate(strategies.recurrent())


def changed(case, **arrays):
  return dataclasses.replace(case, arrays=case.arrays | arrays)


def spoiled(array, where, junk):
  """With `junk` in the rows where the leading axes' `where` is true."""
  return np.where(np.expand_dims(where, tuple(range(where.ndim, array.ndim))), junk, array).astype(
    array.dtype
  )


class InvariantsTest(harness.TestCase):
  JUNK = st.sampled_from([np.nan, np.inf, -6e4])

  def assert_equal(self, actual, expected):
    """Exactly, but for the sign of a zero."""
    jax.tree.map(
      lambda a, b: np.testing.assert_equal(np.float64(a), np.float64(b)), actual, expected
    )

  @invariant(strategies.attention(always=("key lengths", "query lengths")), SEEDS, MACHINES, JUNK)
  def test_what_no_query_sees_changes_nothing(self, family, seed, machine, junk):
    case = family(seed)
    run, visible, arrays = case.compile("cpu"), case.visible(), case.arrays
    key_heads = arrays["key"].shape[2]
    unseen = ~visible.reshape(len(visible), key_heads, -1, visible.shape[-1]).any(2).mT
    junked = {name: spoiled(arrays[name], unseen, junk) for name in ("key", "value")}
    junked["query"] = spoiled(arrays["query"], ~visible.any(-1).mT, junk)
    self.assert_equal(on(machine, run, changed(case, **junked)), on(machine, run, case))

  @invariant(
    strategies.attention(WIDE, never=("dropout_rate", "sinks", "starts", "key lengths")),
    SEEDS,
    MACHINES,
    st.floats(0, 1),
  )
  def test_splitting_the_keys_and_merging_changes_nothing(self, family, seed, machine, share):
    case = family(seed)
    batch, keys = case.arrays["key"].shape[:2]
    cut = np.full(batch, int(share * keys), np.int32)

    @jax.jit
    def run(arrays):
      def attend(**part):
        return nn.dot_product_attention(**arrays, **case.options, **part, return_residual=True)

      return nn.merge_attention(
        attend(key_value_seq_lengths=cut), attend(key_value_starts=cut)
      ), attend()

    self.assert_close(*on(machine, run, case.arrays), 64 * rounding(family.dtype))

  @invariant(strategies.recurrent(always=("lengths",)), SEEDS, MACHINES, JUNK)
  def test_a_sequence_s_padding_changes_nothing(self, family, seed, machine, junk):
    case = family(seed)
    run, padding = case.compile("cpu"), np.arange(family.steps) >= case.lengths[:, None]
    junked = changed(case, x=spoiled(case.arrays["x"], padding, junk))
    self.assert_equal(on(machine, run, junked), on(machine, run, case))

  @invariant(strategies.recurrent(WIDE, one_way=True), SEEDS, MACHINES, st.floats(0, 1))
  def test_a_sequence_in_pieces_equals_one_run(self, family, seed, machine, share):
    case, cut = family(seed), int(share * family.steps)

    def piece(arrays, start, end):
      lengths = None if case.lengths is None else case.lengths - start
      resets = None if case.resets is None else case.resets[:, start:end]
      own = dataclasses.replace(case, lengths=lengths, resets=resets)
      return own.apply("cpu", arrays | {"x": arrays["x"][:, start:end]})

    @jax.jit
    def run(arrays):
      first, *states = piece(arrays, 0, cut)
      second, *states = piece(arrays | dict(zip(("h_0", "c_0"), states, strict=False)), cut, None)
      return [jnp.concatenate([first, second], 1), *states], case.apply("cpu", arrays)

    self.assert_close(*on(machine, run, case.arrays), 64 * rounding(family.dtype))


if __name__ == "__main__":
  absltest.main()
