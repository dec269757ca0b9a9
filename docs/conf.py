"""Sphinx's settings for `make docs`. The README is the front page, and lists the other pages."""

import re
import shutil
from importlib import metadata

project = "torchonline"
release = metadata.version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs", "docs/*.md"]
exclude_patterns = [".*", "build", "runs"]
myst_heading_anchors = 3
smartquotes_action = "D"  # dashes only, since straight quotes mark Python's strings

default_role = "code"
add_module_names = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_default_options = {"members": True}
napoleon_attr_annotations = False
napoleon_use_ivar = True
napoleon_use_param = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False


def add_navigation(app, name, source):
    """Make the sidebar from the README's tables of pages. A page that they lack is an error."""
    if name == root_doc:
        for part in source[0].partition("\n## Manual\n")[2].split("\n### ")[1:]:
            caption = part.partition("\n")[0]
            pages = "\n".join(re.findall(r"^\| \[.*?\]\((.*?)\.md\)", part, re.MULTILINE))
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def escape_formulas(app, what, name, member, options, lines):
    """In a docstring, w* and |x| are mathematics and not markup."""
    lines[:] = [re.sub(r"(`.*?`)|([*|])", lambda m: m[1] or "\\" + m[2], line) for line in lines]


def copy_front_page(app, error):
    if not error:
        shutil.copy(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-docstring", escape_formulas, priority=100)  # before napoleon
    app.connect("build-finished", copy_front_page)
