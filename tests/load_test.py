"""Many callers, few threads and a busy machine: no deadlock, the same bits, and no leak."""

import concurrent.futures
import hashlib
import itertools
import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
from absl.testing import absltest

from jax_ext import nn, rnn
from tests.support import attention_cases, harness, recurrent_cases

# Large enough for threads to share. With one sequence, they wait for each other at every step.
ATTENTION = attention_cases.sized(2, 600, 600, 2, 2, 16, is_causal=True)
LSTM = recurrent_cases.sized(rnn.LSTM(8, 256), 1, 60)
ON_ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from tests.support import harness
from tests import load_test
run = load_test.compiled()
with harness.thread_count(4):
  crowded = run()
print(run(), crowded)
"""


def compiled():
  """A function that trains both cases, and gives a digest of all their results."""
  runs = [case.compile("cpu") for case in (ATTENTION, LSTM)]

  def digest(_=None):
    arrays = jax.tree.leaves([run() for run in runs])
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()

  return digest


def resident_bytes():
  return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class LoadTest(harness.TestCase):
  def test_eight_python_threads_on_a_busy_machine(self):
    run = compiled()
    expected = run()
    for _ in range(min(2 * os.cpu_count(), 16)):
      spinner = self.enterContext(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
      self.addCleanup(spinner.kill)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
      self.assertEqual(set(pool.map(run, range(32))), {expected})

  def test_eight_devices(self):
    def gradients(attention, recurrent):
      def loss(attention, recurrent):
        output = nn.dot_product_attention(**attention, is_causal=True)
        return output.sum() + LSTM.apply("cpu", recurrent)[0].sum()

      return jax.grad(loss, (0, 1))(attention, recurrent)

    arrays = ATTENTION.arrays, LSTM.arrays
    expected, on_each = jax.jit(gradients)(*arrays), jax.pmap(gradients)
    for _ in range(4):
      results = jax.device_get(on_each(*jax.tree.map(lambda x: np.stack([x] * 8), arrays)))
      for device in range(8):
        self.assert_same_bits(jax.tree.map(lambda x, at=device: x[at], results), expected)

  @absltest.skipUnless(sys.platform == "linux", "needs sched_setaffinity")
  def test_one_core(self):
    run = harness.run_python(ON_ONE_CORE)
    self.assertEqual(run.stdout.split(), [compiled()()] * 2, run.stderr)

  @absltest.skipUnless(sys.platform == "linux", "reads /proc")
  def test_memory_stays_flat_over_changing_shapes(self):
    cases = [attention_cases.sized(1, 1 + 5 * n, 3 + 9 * n, 2, 1, 4 + n) for n in range(6)]
    cases += [recurrent_cases.sized(rnn.GRU(3, 4 + 15 * n), 1 + n % 3, 2 + n) for n in range(6)]
    for case in cases:
      case.cotangents = jax.device_put(case.cotangents)
      case.arrays = jax.device_put(case.arrays)
    runs = itertools.cycle([case.compile("cpu") for case in cases])

    def after(programs):
      with harness.thread_count(2):
        for run in itertools.islice(runs, programs):
          run()
      return resident_bytes()

    # Each program calls three kernels, so a leak of 50 bytes a call would show.
    settled = after(3_000)
    self.assertLess(after(34_000) - settled, 5e6)


if __name__ == "__main__":
  absltest.main()
