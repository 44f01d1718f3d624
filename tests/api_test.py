"""Our names and signatures beside the installed JAX's, and the examples in our docstrings."""

import ast
import graphlib
import importlib
import inspect
import typing

from absl.testing import absltest, parameterized
from jax.experimental import rnn as jax_rnn

import jax_ext
from tests.support import harness

MODULES = {
  "jax_ext.nn": "jax.nn",
  "jax_ext.nn.initializers": "jax.nn.initializers",
  "jax_ext.initializers": "jax.nn.initializers",
}
PASSED_THROUGH = {"scaled_matmul", "scaled_dot_general", "get_scaled_dot_general_config"}
RNN_NAMES = ["lstm", "lstm_ref", "init_lstm_weight", "get_num_params_in_lstm"]
RNN_NAMES += ["unpack_lstm_weights", "swap_lstm_gates"]
CHANGED_DEFAULTS = {("standardize", "algorithm"): "stable"}


def parameters(function):
  return {
    parameter.name: (parameter.kind, parameter.default)
    for parameter in inspect.signature(function).parameters.values()
  }


class ApiTest(harness.TestCase):
  @parameterized.parameters(*MODULES.items())
  def test_names_and_signatures(self, ours, theirs):
    ours, theirs = map(importlib.import_module, (ours, theirs))
    names = [name for name in dir(theirs) if not name.startswith("_")]
    self.assertContainsSubset(names, ours.__all__)
    for name in names:
      mine, original = getattr(ours, name), getattr(theirs, name)
      self.assertEqual(mine is original, name in PASSED_THROUGH, name)
      if inspect.ismodule(original) or inspect.isclass(original):
        continue
      self.assert_accepts(name, mine, original)

  @parameterized.parameters(*RNN_NAMES)
  def test_recurrent_signatures(self, name):
    self.assert_accepts(name, getattr(jax_ext.rnn, name), getattr(jax_rnn, name))

  def assert_accepts(self, name, mine, original):
    wanted = {
      key: (kind, CHANGED_DEFAULTS.get((name, key), default))
      for key, (kind, default) in parameters(original).items()
    }
    actual = parameters(mine)
    self.assertEqual({key: actual.get(key) for key in wanted}, wanted, name)
    positional = [
      key for key, (kind, _) in wanted.items() if kind != inspect.Parameter.KEYWORD_ONLY
    ]
    self.assertEqual(list(actual)[: len(positional)], positional, name)
    for key in actual.keys() - wanted.keys():
      self.assertIsNot(actual[key][1], inspect.Parameter.empty, f"{name} requires {key}")

  @parameterized.parameters(jax_ext, jax_ext.nn, jax_ext.initializers, jax_ext.rnn)
  def test_every_function_has_an_example_that_runs(self, module):
    names = set(module.__all__) - PASSED_THROUGH - {"initializers", "nn", "rnn", "Initializer"}
    self.assert_examples_run(module, names)

  @parameterized.parameters(jax_ext, jax_ext.nn, jax_ext.initializers, jax_ext.rnn)
  def test_functions_say_what_they_return(self, module):
    for name in set(module.__all__) - PASSED_THROUGH:
      if inspect.isfunction(function := getattr(module, name)):
        self.assertRegex(function.__doc__, r"(?s)\n *Returns:\n.*\n *Examples:\n", name)
        self.assertNotRegex(str(typing.get_type_hints(function)["return"]), r"\bAny\b", name)

  def test_importing_brings_in_no_framework(self):
    code = "import sys, jax_ext; print(*{name.partition('.')[0] for name in sys.modules})"
    imported = harness.run_python(code).stdout.split()
    self.assertIn("jax_ext", imported)
    self.assertNoCommonElements(
      imported, ["equinox", "flax", "keras", "onnx", "safetensors", "torch"]
    )

  def test_imports_point_one_way(self):
    graph = {}
    for path in (harness.ROOT / "jax_ext" / "_src").rglob("*.py"):
      own = ".".join(path.relative_to(harness.ROOT).with_suffix("").parts)
      imports = (
        x for x in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(x, ast.ImportFrom)
      )
      graph[own] = {f"{x.module}.{name.name}" for x in imports for name in x.names}
      graph[own] |= {name.rpartition(".")[0] for name in graph[own]}
    self.assertIn("jax_ext._src.fused.primitives", graph["jax_ext._src.attention.run"])
    graphlib.TopologicalSorter(graph).prepare()  # Raises on a cycle.
    private = [own for own in graph if any(name.startswith("jax._src") for name in graph[own])]
    self.assertEqual(private, ["jax_ext._src.compat"])


if __name__ == "__main__":
  absltest.main()
