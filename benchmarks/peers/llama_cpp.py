"""SmolLM2 in llama.cpp, if its `llama-bench` is on the PATH."""

import json
import pathlib
import shutil
import subprocess
import tempfile

import gguf
import jax.numpy as jnp
import numpy as np
import smollm
from generation import Tensors

from benchmarks import machine

_TYPES = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def available() -> bool:
  return bool(shutil.which("llama-bench"))


def _type_of(name: str, tensor: np.ndarray, storage: str) -> gguf.GGMLQuantizationType:
  """In a Q4_0 file of SmolLM2, `llama-quantize` gives the tied embedding Q8_0."""
  if storage == "int4" and "embed_tokens" in name:
    storage = "int8"
  return gguf.GGMLQuantizationType[_TYPES[storage] if tensor.ndim == 2 else "F32"]


def rounded(tensors: Tensors, storage: str) -> Tensors:
  """The weights that llama.cpp's file would hold, in float32."""

  def through_file(name: str, tensor: np.ndarray) -> np.ndarray:
    kind = _type_of(name, tensor, storage)
    return gguf.dequantize(gguf.quantize(tensor, kind), kind)

  return {name: jnp.asarray(through_file(name, np.float32(x))) for name, x in tensors.items()}


def _write(path: pathlib.Path, model: smollm.Model, tensors: Tensors, storage: str) -> None:
  """The same matrices. Timing needs no tokenizer, nor llama.cpp's order of the rotated pairs."""
  writer = gguf.GGUFWriter(path, "llama")
  writer.add_block_count(model.num_hidden_layers)
  writer.add_context_length(model.max_length)
  writer.add_embedding_length(model.hidden_size)
  writer.add_feed_forward_length(len(tensors["model.layers.0.mlp.up_proj.weight"]))
  writer.add_head_count(model.num_attention_heads)
  writer.add_head_count_kv(model.num_key_value_heads)
  writer.add_layer_norm_rms_eps(model.rms_norm_eps)
  writer.add_rope_freq_base(model.rope_theta)
  writer.add_vocab_size(len(tensors["model.embed_tokens.weight"]))
  writer.add_tokenizer_model("none")
  names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.num_hidden_layers)
  for key, tensor in tensors.items():
    values = np.asarray(tensor, np.float32)
    data = gguf.quantize(values, kind := _type_of(key, values, storage))
    writer.add_tensor(names.get_name(key, (".weight",)), data, raw_dtype=kind)
  writer.write_header_to_file()
  writer.write_kv_data_to_file()
  writer.write_tensors_to_file()
  writer.close()


def rates(
  model: smollm.Model, tensors: Tensors, storage: str, prompt: int, count: int
) -> tuple[float, float]:
  """Tokens a second, in prefill and in decoding after it."""
  with tempfile.TemporaryDirectory() as folder:
    _write(path := pathlib.Path(folder, "model.gguf"), model, tensors, storage)

    def rate(*sizes: object) -> float:
      command = ["llama-bench", "-m", path, "-t", machine.CORES, "-o", "json", *sizes]
      (result,) = json.loads(
        subprocess.run([*map(str, command)], capture_output=True, check=True).stdout
      )
      return float(np.median(result["samples_ts"]))

    return rate("-p", prompt, "-n", 0), rate("-p", 0, "-n", count, "-d", prompt)
