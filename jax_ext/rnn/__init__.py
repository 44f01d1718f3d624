"""Recurrent layers: ``jax.experimental.rnn`` on every device, with GRU and Elman cells too."""

from jax_ext._src import public as _public
from jax_ext._src.checkpoints.flax import from_flax as from_flax
from jax_ext._src.checkpoints.flax import to_flax as to_flax
from jax_ext._src.checkpoints.keras import from_keras as from_keras
from jax_ext._src.checkpoints.keras import to_keras as to_keras
from jax_ext._src.checkpoints.onnx import from_onnx as from_onnx
from jax_ext._src.checkpoints.onnx import to_onnx as to_onnx
from jax_ext._src.checkpoints.pytorch import from_torch as from_torch
from jax_ext._src.checkpoints.pytorch import to_torch as to_torch
from jax_ext._src.linear_recurrence.api import causal_conv as causal_conv
from jax_ext._src.linear_recurrence.api import linear_scan as linear_scan
from jax_ext._src.linear_recurrence.api import selective_scan as selective_scan
from jax_ext._src.recurrent.api import elman as elman
from jax_ext._src.recurrent.api import gru as gru
from jax_ext._src.recurrent.api import lstm as lstm
from jax_ext._src.recurrent.api import lstm_ref as lstm_ref
from jax_ext._src.recurrent.compiler.api import scan_cell as scan_cell
from jax_ext._src.recurrent.flat_api import get_num_params_in_elman as get_num_params_in_elman
from jax_ext._src.recurrent.flat_api import get_num_params_in_gru as get_num_params_in_gru
from jax_ext._src.recurrent.flat_api import get_num_params_in_lstm as get_num_params_in_lstm
from jax_ext._src.recurrent.flat_api import init_elman_weight as init_elman_weight
from jax_ext._src.recurrent.flat_api import init_gru_weight as init_gru_weight
from jax_ext._src.recurrent.flat_api import init_lstm_weight as init_lstm_weight
from jax_ext._src.recurrent.flat_api import pack_elman_weights as pack_elman_weights
from jax_ext._src.recurrent.flat_api import pack_gru_weights as pack_gru_weights
from jax_ext._src.recurrent.flat_api import pack_lstm_weights as pack_lstm_weights
from jax_ext._src.recurrent.flat_api import swap_lstm_gates as swap_lstm_gates
from jax_ext._src.recurrent.flat_api import unpack_elman_weights as unpack_elman_weights
from jax_ext._src.recurrent.flat_api import unpack_gru_weights as unpack_gru_weights
from jax_ext._src.recurrent.flat_api import unpack_lstm_weights as unpack_lstm_weights
from jax_ext._src.recurrent.layers import GRU as GRU
from jax_ext._src.recurrent.layers import LSTM as LSTM
from jax_ext._src.recurrent.layers import Elman as Elman
from jax_ext._src.recurrent.prepared import PreparedLayers as PreparedLayers
from jax_ext._src.recurrent.prepared import QuantizedLayers as QuantizedLayers

_public.publish(__name__)
