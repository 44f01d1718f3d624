"""The example's MiniLM, unchanged but for `prepare` and `fuse`, beside ONNX Runtime's models."""

import pydoc_data.topics
from collections.abc import Iterator

import huggingface_hub
import jax.numpy as jnp
import minilm
import numpy as np
import onnxruntime

import jax_ext
from benchmarks import machine, report, timing
from benchmarks.settings import Settings
from benchmarks.timing import Contender

SIZES = (1, 16), (1, 128), (16, 128)  # Sentences, and tokens in each.
_PLAIN, _THEIR_INT8 = "float32, left to XLA", "ONNX Runtime, dynamic int8"
_ONNX_FILES = {"ONNX Runtime, float32": "model.onnx", _THEIR_INT8: "model_quantized.onnx"}
_STORAGES = {
  "float32": {},
  "int8": {"dtype": jnp.int8},
  "int8, int8 activations": {"dtype": jnp.int8, "activations": jnp.int8},
}


def _session(file: str) -> onnxruntime.InferenceSession:
  options = onnxruntime.SessionOptions()
  options.intra_op_num_threads = machine.CORES
  path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
  return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def _in_onnx_runtime(session: onnxruntime.InferenceSession, tokens: np.ndarray) -> Contender:
  ids = tokens.astype(np.int64)
  feed = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
  return Contender(lambda: session.run(None, feed))


def _passages(count: int, length: int) -> np.ndarray:
  """Real text, because rounding errors depend on the activations' outliers."""
  topics = sorted(pydoc_data.topics.topics.values(), key=len)[-count:]
  tokens, is_real = minilm.tokenize(topics)
  assert is_real[:, :length].all()
  return np.hstack([tokens[:, : length - 1], tokens[:, -1:]])  # The last one ends the sentence.


def tables(settings: Settings) -> Iterator[str]:
  encode, weights = minilm.fetch()
  sizes, example = settings.pick(SIZES, SIZES[:1]), _passages(*SIZES[0])
  ours = {_PLAIN: (encode, weights)}
  for name, options in settings.pick(_STORAGES.items(), [*_STORAGES.items()][-1:]):
    prepared = jax_ext.prepare(encode, weights, example, example > 0, **options)
    ours[name] = jax_ext.fuse(encode), prepared
  sessions = {name: _session(file) for name, file in _ONNX_FILES.items()}
  lines = {name: [name] for name in (*ours, *sessions)}
  for size in sizes:
    tokens = _passages(*size)
    contenders = {name: timing.jitted(*pair, tokens, tokens > 0) for name, pair in ours.items()}
    contenders |= {name: _in_onnx_runtime(session, tokens) for name, session in sessions.items()}
    timing.check_agreement({x: contenders[x] for x in contenders if "int8" not in x}, 1e-4)
    seconds = timing.race(contenders, settings, None)
    for name, time in seconds.items():
      lines[name].append(f"{report.milliseconds(time)} ({seconds[_THEIR_INT8] / time:.2f}×)")

  # The errors are those of the last hidden states at the last size.
  hidden = {name: np.asarray(each.arrays(each.run())[0]) for name, each in contenders.items()}
  for name, states in hidden.items():
    errors = states - hidden[_PLAIN]
    cosines = (minilm.pool(states, tokens > 0) * minilm.pool(hidden[_PLAIN], tokens > 0)).sum(-1)
    assert cosines.min() > 0.9, f"{name} strays too far"
    lines[name] += [f"{x:.4f}" for x in (np.sqrt(np.mean(errors**2)), np.abs(errors).max())]
    lines[name].append(f"{cosines.min():.4f}")
  header = ["MiniLM, ms (speed over ONNX Runtime's int8)", *(f"{a} × {b}" for a, b in sizes)]
  yield report.markdown([*header, "RMS error", "largest", "least cosine"], list(lines.values()))
