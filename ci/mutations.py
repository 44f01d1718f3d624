"""Plants faults in a copy of the kernels, one at a time, and fails if the native tests miss one."""

import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parent.parent
# A name, a file relative to jaxlib_ext/cpu, some of its text, and what replaces that.
FAULTS = (
  ("a window one key short", "attention/key_bounds.h", "offset + right + 1}", "offset + right}"),
  ("a missed rescale", "attention/forward.simd.cc", "? state.softmax.rescale", "? nullptr"),
  ("an overflow left in", "attention/softmax.h", "return any == 0;", "return true;"),
  ("a tiny value replaced", "attention/softmax.h", "value - value == 0 ? value : Load", "Load"),
  ("a hidden key as the origin", "attention/alibi.h", "has_gaps ? kNone : Best", "Best"),
  ("a merge without weights", "attention/decode.simd.cc", "i) * theirs", "i) + 0 * theirs"),
  ("a hidden NaN let through", "attention/staging.h", "(finite_ ? exact_ : cleaned_)", "exact_"),
  (
    "unseen keys left unwritten",
    "attention/backward_products.h",
    "{held.end, pair->end_key}",
    "{0, 0}",
  ),
  ("a gap left unwritten", "attention/backward_products.h", "{done_, keys.begin}", "{0, 0}"),
  (
    "a chunk skipped too early",
    "attention/schedule.cc",
    "CeilDiv(keys.end, key_chunk_)",
    "CeilDiv(keys.end - 1, key_chunk_)",
  ),
  (
    "a shared gradient's copy lost",
    "attention/schedule.cc",
    "if (copies_ > 1) each_task",
    "if (copies_ > 2) each_task",
  ),
  ("a lane's window too wide", "attention/small.simd.cc", "index < end ?", "index <= end ?"),
  (
    "a dropped tail",
    "matmul/kernels/rows.simd.cc",
    "tiles.wanted.end -= whole;",
    "tiles.wanted.end -= whole + 1;",
  ),
  (
    "a deep product overwritten",
    "matmul/multiply.simd.cc",
    "is_first && to_.update ==",
    "to_.update ==",
  ),
  (
    "a deep sum lost under a bias",
    "matmul/multiply.simd.cc",
    "is_first && to_.update ==",
    "(is_first || to_.addend.data) && to_.update ==",
  ),
  (
    "another panel's scales",
    "matmul/multiply.simd.cc",
    "scales + block.columns.begin",
    "scales + offset",
  ),
  ("tiny pieces flushed", "matmul/kernels/amx_floats.simd.cc", "= 0x1p24f;", "= 1;"),
  (
    "an infinity split",
    "matmul/kernels/amx_floats.simd.cc",
    "(not_finite)) != 0)",
    "(not_finite)) == 1)",
  ),
  (
    "a piece left out",
    "matmul/kernels/amx.simd.cc",
    "Max(a.pieces, b.pieces) - 1",
    "Max(a.pieces, b.pieces) / 2",
  ),
  (
    "tiles not configured",
    "matmul/kernels/amx.simd.cc",
    "unit.Configure(kWholeTiles)",
    "unit.Release()",
  ),
  ("panels cut by the threads", "attention/forward.simd.cc", "kernel_.sums_step_by_step", "true"),
  (
    "a relative bias off by one",
    "attention/relative.h",
    "= keys_.end - 1 - panel_",
    "= keys_.end - panel_",
  ),
  (
    "a stale prediction",
    "linear_recurrence/attention_tokens.simd.cc",
    "(i == 0 || may_forget)",
    "may_forget",
  ),
  (
    "a gradient through a reset",
    "linear_recurrence/selective.simd.cc",
    "Fill(d_state_, size_, T{0});",
    "{}",
  ),
  (
    "a wrong checkpoint",
    "linear_recurrence/selective.simd.cc",
    "(states_, checkpoints_ + chunk * size",
    "(states_, checkpoints_",
  ),
  (
    "a reversed reset one step off",
    "linear_recurrence/diagonal.simd.cc",
    "if (sequence_.IsReset(time + p_.reverse))",
    "if (sequence_.IsReset(time))",
  ),
  (
    "a tap across a reset",
    "linear_recurrence/convolution.simd.cc",
    "start - time + past_)",
    "start - time + past_ - 1)",
  ),
  ("a program's index unchecked", "cell_loop/program.cc", "highest < access.buffer.width", "true"),
  ("a tape overwritten", "cell_loop/loop.simd.cc", "steps.begin == 0 ? Update", "true ? Update"),
  ("a reversed stream's start", "cell_loop/bindings.h", "(p.steps - 1) *", "(p.steps - 1) / 2 *"),
  (
    "swapped gates",
    "../rnn/cells/lstm.h",
    "f * previous_memory + i * g;",
    "i * previous_memory + f * g;",
  ),
  ("a reset one step off", "rnn/sequences.h", "At(rank, time + backward)", "At(rank, time)"),
  (
    "a phase that starts early",
    "runtime/parallel.cc",
    "finished_ >= count * tasks_;",
    "finished_ + 1 >= count * tasks_;",
  ),
)


def passes(copy: pathlib.Path) -> bool:
  variables = {**os.environ, "CXXFLAGS": "-O1 -w"}
  subprocess.run([sys.executable, copy / "build/native.py", "test"], env=variables, check=True)
  try:
    run = subprocess.run(
      [copy / ".cache/kernels_test"], capture_output=True, text=True, timeout=120
    )
  except subprocess.TimeoutExpired:
    print("  The tests hung.")
    return False
  print(" ", run.stdout.splitlines()[-1] if run.returncode >= 0 else "The tests crashed.")
  return run.returncode == 0


def main(names: list[str]) -> None:
  survivors = []
  with tempfile.TemporaryDirectory() as folder:
    copy = pathlib.Path(folder)
    for part in ("build", "jaxlib_ext", "tests/native"):
      shutil.copytree(ROOT / part, copy / part)
    print("no fault", flush=True)
    if not passes(copy):
      sys.exit("The tests fail without a fault.")
    for name, file, right, wrong in FAULTS:
      if names and name not in names:
        continue
      print(name, flush=True)
      path = copy / "jaxlib_ext/cpu" / file
      source = path.read_text("utf-8")
      if source.count(right) != 1:
        sys.exit(f"{file}: expected {right!r} once, found it {source.count(right)} times")
      path.write_text(source.replace(right, wrong))
      survivors += [name] * passes(copy)
      path.write_text(source)
  sys.exit(f"These survived: {', '.join(survivors)}" if survivors else None)


if __name__ == "__main__":
  main(sys.argv[1:])
