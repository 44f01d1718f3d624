"""The table of suites. To add one, write its module here and give it a row.

The module has a function `tables(settings)`, which yields Markdown or `report.Comparison`s. It
checks the results of what it times, and takes a few seconds at most if `settings.tiny` is set.
"""

SUITES = {
  "attention": "attention beside its peers",
  "recurrent": "LSTM and GRU layers beside their peers",
  "cells": "cells from research code in rnn.scan_cell, beside lax.scan",
  "other_cells": "narrow, short and odd cells, beside lax.scan",
  "fuse": "hand-written attention and scans under fuse and the patch",
  "linear": "the linear recurrences beside their peers",
  "bfloat16": "attention, LSTMs and dense layers in bfloat16, and float32 on AMX",
  "options": "what attention's options cost",
  "memory": "the peak memory of attention's training step",
  "cache": "writes to a cache of keys and values",
  "prepared": "recurrent layers on prepared weights",
  "dense": "nn.linear on prepared weights",
  "integers": "dense layers and LSTMs with int8 activations, beside ONNX Runtime",
  "decoding": "a language model's speed in each storage type",
  "encoder": "an unchanged encoder on prepared weights, beside ONNX Runtime",
  "quality": "what narrow weights cost trained models",
  "models": "whole models, with jax_ext and without",
  "policy": "a recurrent policy's rollouts and updates",
  "sweep": "seeded shapes between the named ones",
  "cliffs": "extreme sizes and higher derivatives, beside plain JAX",
  "overhead": "the fixed cost of a call",
  "activations": "the activations' speed beside jax.nn's",
  "accuracy": "the activations' errors beside jax.nn's",
  "scaling": "how time follows the threads, the length and the batch",
  "many_cores": "simulated efficiency on 8, 16 and 64 threads",
  "compilation": "the time to trace and compile a transformer",
  "ceilings": "what the simplest loops reach of the machine's limits",
  "profiles": "where the kernels' time goes",
  "gpu": "our back ends on an NVIDIA GPU; runs only when named",
}
