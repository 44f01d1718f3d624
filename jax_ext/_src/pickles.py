"""A pickled function is a module's name and its own, so released modules keep their old names."""

import re
import sys

_MOVED = r"(?<=^jax_ext\._src\.)(nn\.|adapters\.(?=patching)|fused\.(?=export))"


def keep_old_names() -> None:
  """Call this once the modules are imported. Unpickling imports jax_ext before it seeks them."""
  for name, module in list(sys.modules.items()):
    sys.modules.setdefault(re.sub(_MOVED, "", name), module)
