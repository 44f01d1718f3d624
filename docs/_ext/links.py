"""Checks the links that Sphinx does not: the README's, and those to JAX's names."""

import pathlib
import pkgutil
import urllib.parse
from collections.abc import Iterator

from docutils import nodes
from markdown_it import MarkdownIt
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util import logging

logger = logging.getLogger(__name__)


def _targets(page: pathlib.Path) -> Iterator[str]:
  for block in MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8")):
    for token in block.children or ():
      if target := token.attrs.get("href") or token.attrs.get("src"):
        yield str(target)


def _check_readme(app: Sphinx, env: BuildEnvironment) -> None:
  readme = pathlib.Path(app.srcdir).parent / "README.md"
  for target in _targets(readme):
    url = urllib.parse.urlsplit(target)
    if url.scheme or not url.path:
      continue
    path = readme.parent / url.path
    headings = env.metadata.get(env.path2doc(path) or "", {}).get("myst_slugs", ())
    if not path.exists():
      logger.warning("README.md links to a missing file: %s", target)
    elif url.fragment and path.is_relative_to(app.srcdir) and url.fragment not in headings:
      logger.warning("README.md links to a missing heading: %s", target)


def _name_in_jax(
  app: Sphinx, env: BuildEnvironment, node: addnodes.pending_xref, text: nodes.Element
) -> nodes.Element | None:
  """Leaves a name as text if the installed JAX has it. A link would need JAX's index."""
  if not node["reftarget"].startswith("jax."):
    return None
  try:
    pkgutil.resolve_name(node["reftarget"])
  except (AttributeError, ImportError, ValueError):
    return None
  return text


def setup(app: Sphinx) -> None:
  app.connect("env-check-consistency", _check_readme)
  app.connect("missing-reference", _name_in_jax)
