"""Formulas as MathML, which browsers draw themselves. Sphinx's default fetches MathJax."""

from typing import Any

from docutils import nodes
from docutils.utils.math import MathError, latex2mathml
from sphinx.application import Sphinx
from sphinx.util import logging

logger = logging.getLogger(__name__)


def _visit(translator: Any, node: nodes.math | nodes.math_block) -> None:
  block = isinstance(node, nodes.math_block)
  try:
    formula = latex2mathml.tex2mathml(node.astext().strip(), as_block=block)
  except MathError as error:
    logger.warning("%s, in the formula %s", error, node.astext(), location=node)
  else:
    translator.body.append(f'<div class="formula">{formula}</div>' if block else formula)
  raise nodes.SkipNode


def setup(app: Sphinx) -> None:
  app.add_html_math_renderer("mathml", (_visit, None), (_visit, None))
