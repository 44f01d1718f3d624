"""Recurrent layers: `jax.experimental.rnn` on every device, with GRU and Elman cells too."""

from jax_ext._src.checkpoints.keras import from_keras, to_keras
from jax_ext._src.checkpoints.onnx import from_onnx, to_onnx
from jax_ext._src.checkpoints.pytorch import from_torch, to_torch
from jax_ext._src.recurrent.api import elman, gru, lstm, lstm_ref
from jax_ext._src.recurrent.layers import GRU, LSTM, Elman
from jax_ext._src.recurrent.scan import scan_cell
from jax_ext._src.recurrent.weights import (
  get_num_params_in_elman,
  get_num_params_in_gru,
  get_num_params_in_lstm,
  init_elman_weight,
  init_gru_weight,
  init_lstm_weight,
  pack_elman_weights,
  pack_gru_weights,
  pack_lstm_weights,
  swap_lstm_gates,
  unpack_elman_weights,
  unpack_gru_weights,
  unpack_lstm_weights,
)

__all__ = [
  "Elman",
  "GRU",
  "LSTM",
  "elman",
  "from_keras",
  "from_onnx",
  "from_torch",
  "get_num_params_in_elman",
  "get_num_params_in_gru",
  "get_num_params_in_lstm",
  "gru",
  "init_elman_weight",
  "init_gru_weight",
  "init_lstm_weight",
  "lstm",
  "lstm_ref",
  "pack_elman_weights",
  "pack_gru_weights",
  "pack_lstm_weights",
  "scan_cell",
  "swap_lstm_gates",
  "to_keras",
  "to_onnx",
  "to_torch",
  "unpack_elman_weights",
  "unpack_gru_weights",
  "unpack_lstm_weights",
]
