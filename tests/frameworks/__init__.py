"""The adapters, each held to its real framework."""

import os

os.environ["KERAS_BACKEND"] = "jax"
