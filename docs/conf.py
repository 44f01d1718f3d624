"""The manual's site. `python build/build.py docs` builds it, with no network and no plugin."""

import os
import pathlib
import runpy
import sys

DOCS = pathlib.Path(__file__).resolve().parent
sys.path[:0] = [str(DOCS / "_ext"), str(DOCS.parent)]
os.environ["KERAS_BACKEND"] = "jax"

project = "jax_ext"
release = runpy.run_path(str(DOCS.parent / "jax_ext" / "version.py"))["__version__"]

extensions = [
  "myst_parser",
  "sphinx.ext.autodoc",
  "sphinx.ext.autosummary",
  "sphinx.ext.napoleon",
  "sphinx_copybutton",
  "links",
  "mathml",
  "reference",
]

nitpicky = True
default_role = "literal"
myst_heading_anchors = 6  # GitHub's, so that one link serves both.

autodoc_typehints = "none"  # Spelled out, `ArrayLike` alone takes a line for each argument.
autosummary_generate = False
napoleon_use_param = False  # Keeps arguments that share a description together.
napoleon_use_ivar = True
napoleon_attr_annotations = False
napoleon_custom_sections = ["Returns"]  # As prose: what precedes a colon there is not a type.

html_theme = "sphinx_book_theme"
html_title = f"jax_ext {release}"
html_theme_options = {
  "use_download_button": False,
  "use_fullscreen_button": False,
  "show_toc_level": 2,
  "navbar_persistent": [],  # The sidebar has the search.
  "footer_content_items": [],
}
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_math_renderer = "mathml"
html_copy_source = False
toc_object_entries_show_parents = "hide"
copybutton_exclude = ".linenos, .gp, .go"
