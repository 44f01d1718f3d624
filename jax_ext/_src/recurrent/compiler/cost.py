"""Counts the work of a compiled cell and of its scan, and chooses how to run a program."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_ext._src import checks
from jax_ext._src.fused.cost import LANES, Estimate, Work
from jax_ext._src.recurrent.compiler.program import REDUCTIONS, Instruction, Program
from jax_ext._src.recurrent.compiler.schedule import Stage

_LARGE_DOT = 8192  # From here on, XLA multiplies an example's own matrices at full speed.
_SERIES = {"exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc", "sqrt", "rsqrt"}
_C_LIBRARY = {"sin", "cos", "pow", "atan2", "rem"}


def _typical(size: int) -> int:
  return 64 if checks.is_symbolic(size) else size


def _vectors(instruction: Instruction) -> tuple[int, int]:
  """How many runs an instruction takes for a row, and how many vectors each has."""
  outer, middle, inner = instruction.sizes
  if instruction.op in REDUCTIONS and any(x.strides[2] not in (0, 1) for x in instruction.accesses):
    middle, inner, axis = inner, middle, 1
  else:
    axis = 2
  if any(access.strides[axis] not in (0, 1) for access in instruction.accesses):
    return outer * middle * inner, 1
  return outer * middle, -(-inner // LANES)


def puts_rows_in_lanes(program: Program, batch: int) -> bool:
  """Whether to give each vector lane an example. That suits many examples of a narrow cell."""
  instructions = program.instructions
  if any(x.is_product or x.stage in (Stage.BEFORE_STEPS, Stage.AFTER_STEPS) for x in instructions):
    return False
  by_rows = sum(runs * (vectors + 1) for runs, vectors in map(_vectors, instructions))
  copied = sum(x.sizes[2] for x in instructions if x.is_transfer)
  elements = sum(math.prod(x.sizes) for x in instructions)
  return copied + 2 * elements / min(_typical(batch), LANES) < by_rows


def hoists_all(program: Program, batch: int) -> bool:
  """Whether a step is so small that the fixed cost of its instructions counts."""
  is_small = _typical(batch) * program.scratch_width <= 1024
  return is_small and not puts_rows_in_lanes(program, batch)


class _Unit(NamedTuple):
  """What one unit of a cell's work takes in the loop and in the scan."""

  part: str  # Of the loop's time, as `explain` names it.
  loop: Work
  scan: Work


_CALL, _WEIGHTS, _STEPS = "the call", "a pass over the weights", "the fixed work of each step"
_PRODUCTS, _ROWS = "matrix products", "the work on each row"
_NONE = Work()
# These were fitted to named and random cells.
_UNITS = {
  # Once for a pass: its call, packing a weight, and writing a weight's gradient.
  "call": _Unit(_CALL, Work(handoffs=4, calls=1, tasks=83), Work(handoffs=4, tasks=20)),
  "weight": _Unit(_WEIGHTS, Work(bytes=20), Work(bytes=10)),
  "gradient": _Unit(_WEIGHTS, Work(bytes=27), Work(bytes=17)),
  # At each step. A scan reads every weight again, and adds to every gradient.
  "instruction": _Unit(_STEPS, Work(vectors=4.5), _NONE),
  "reduction": _Unit(_STEPS, Work(tasks=0.55), Work(tasks=1)),
  "product": _Unit(_STEPS, Work(tasks=1.05), _NONE),
  "matrix": _Unit(_STEPS, _NONE, Work(tasks=8)),
  "weight_at_step": _Unit(_PRODUCTS, Work(bytes=0.17), Work(bytes=0.67)),
  "gradient_at_step": _Unit(_PRODUCTS, Work(bytes=0.67), Work(bytes=5.3)),
  # For each example at each step. The loop works on runs of whole vectors.
  "multiply_add": _Unit(_PRODUCTS, Work(multiply_adds=1), Work(multiply_adds=1.7)),
  "padding": _Unit(_PRODUCTS, Work(multiply_adds=3.7), _NONE),
  "run": _Unit(_ROWS, Work(vectors=1.4), _NONE),
  "vector": _Unit(_ROWS, Work(vectors=1), _NONE),
  "element": _Unit(_ROWS, _NONE, Work(vectors=0.25)),
  "large_dot": _Unit(_ROWS, _NONE, Work(multiply_adds=4.3)),
  "transposed": _Unit(_ROWS, Work(vectors=1), _NONE),
  "reduced": _Unit(_ROWS, _NONE, Work(vectors=0.35)),
  "series": _Unit(_ROWS, Work(vectors=0.33), Work(vectors=0.8)),
  "library": _Unit(_ROWS, _NONE, Work(vectors=3)),
  "library_lane": _Unit(_ROWS, Work(vectors=3), _NONE),
  "moved": _Unit(_ROWS, Work(bytes=9.7), Work(bytes=16.7)),
  "taped": _Unit(_ROWS, Work(bytes=5), _NONE),
  "taped_narrow": _Unit(_ROWS, Work(vectors=1), _NONE),
}
# The estimates are rough, and a wrong choice of the scan leaves a user no worse off than before.
_LEAST_GAIN = 1.25
# If a step has no more elements than these, XLA compiles the whole scan to one tight loop.
_TINY_STEP = 200


def _work(program: Program, batch: int, steps: int) -> collections.Counter[str]:
  """How much a pass does of each kind of work."""
  once: collections.Counter[str] = collections.Counter(call=1)
  each_step: collections.Counter[str] = collections.Counter()
  each_row: collections.Counter[str] = collections.Counter()
  each_step["matrix"] = len(program.matrices) + len({slab.gradient for slab in program.slabs})
  in_lanes = puts_rows_in_lanes(program, batch)
  for instruction in program.instructions:
    if instruction.stage in (Stage.START, Stage.END):
      continue
    op, elements = instruction.op, math.prod(instruction.sizes)
    if instruction.is_product:
      repeats, depth, width = instruction.sizes
      once["weight"] += depth * width
      each_step.update(product=1, weight_at_step=depth * width)
      each_row.update(multiply_add=elements, padding=repeats * depth * (-width % LANES))
      continue
    runs, vectors = _vectors(instruction)
    each_step.update(instruction=1, reduction=op in REDUCTIONS)
    if not in_lanes:
      each_row.update(run=runs, vector=runs * vectors)
    elif instruction.is_transfer:
      each_row["run"] += elements
    else:
      each_step["vector"] += elements * -(-batch // LANES)
    if op in _C_LIBRARY:
      each_row.update(
        library=elements, library_lane=elements if in_lanes else runs * vectors * LANES
      )
    elif instruction.is_transfer:
      each_row["moved"] += elements
    elif op in _SERIES:
      each_row["series"] += elements
    elif op in REDUCTIONS and instruction.sizes[:2] == (1, 1):
      each_row["reduced"] += elements
    elif op == "dot" and elements >= _LARGE_DOT:
      each_row["large_dot"] += elements
    elif op == "copy" and runs == elements:
      each_row["transposed"] += elements
    elif op != "copy":
      each_row["element"] += elements
  for slab in program.slabs:
    size = len(slab.a) * len(slab.b)
    columns = len(slab.a) + len(slab.b)
    each_row["taped" if columns > 4 * LANES else "taped_narrow"] += columns
    once["gradient"] += size
    each_step["gradient_at_step"] += size
    each_row["multiply_add"] += size
  once.update({kind: steps * amount for kind, amount in each_step.items()})
  once.update({kind: steps * batch * amount for kind, amount in each_row.items()})
  return once


def why_scan_is_faster(programs: Sequence[Program], batch: int, steps: int) -> str | None:
  """For a forward pass, or for both passes."""
  batch, steps = _typical(batch), _typical(steps)
  loop: dict[str, Work] = collections.defaultdict(Work)
  scan = Work()
  for program in programs:
    for kind, amount in _work(program, batch, steps).items():
      unit = _UNITS[kind]
      loop[unit.part] += amount * unit.loop
      scan += amount * unit.scan
  in_step = sum(math.prod(x.sizes) for x in programs[0].instructions if x.stage == Stage.STEP)
  if batch * in_step <= _TINY_STEP:
    scan = _UNITS["call"].scan
  return Estimate(loop, scan).why_plain_is_better(_LEAST_GAIN)
