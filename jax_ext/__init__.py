"""``jax.nn`` and ``jax.experimental.rnn``, with fused kernels and right answers at the edges."""

from jax_ext import initializers, nn, rnn
from jax_ext._src import public as _public
from jax_ext._src.adapters import flax_serialization as _flax_serialization
from jax_ext._src.adapters.patching import Patch, patch
from jax_ext._src.explain.advice import Advice
from jax_ext._src.explain.api import explain
from jax_ext._src.explain.report import FusedCall, Report
from jax_ext._src.fused.export import export_checks
from jax_ext._src.migrations import pickles as _pickles
from jax_ext._src.migrations.unlabelled import restore_unlabelled
from jax_ext._src.rewrite.api import fuse
from jax_ext._src.rewrite.findings import Rewrite
from jax_ext._src.rewrite.prepare import prepare
from jax_ext._src.rewrite.prepared_array import PreparedArray
from jax_ext._src.settings import default_implementation
from jax_ext.version import __version__ as __version__

__all__ = [
  "Advice",
  "FusedCall",
  "Patch",
  "PreparedArray",
  "Report",
  "Rewrite",
  "default_implementation",
  "explain",
  "export_checks",
  "fuse",
  "initializers",
  "nn",
  "patch",
  "prepare",
  "restore_unlabelled",
  "rnn",
]

_public.publish(__name__)
_pickles.install()
_flax_serialization.register_once_imported()
