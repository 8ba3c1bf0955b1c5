"""Settings for `make docs`, which builds a site from the Markdown as it is, with Sphinx."""

import shutil
from pathlib import Path

project = html_title = "runpool"
extensions = ["myst_parser"]
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "benchmarks/README.md"]
exclude_patterns = [".*", "site"]  # or it would walk through every virtual environment
root_doc = "README"
myst_heading_anchors = 3
html_theme = "furo"
html_show_copyright = html_copy_source = False

# The pages have no directives, so that they also read well as plain files. A page that is in
# no group here fails the build.
SIDEBAR = {
    "Start": "index choosing tutorial recipes answers testing migrating",
    "Running jobs": "maps queue batches errors checkpoints blocking processes",
    "Limits": "limits rates keys fair shedding redis redis-connecting",
    "Servers that push back": "retry adaptive outages replies refusals http",
    "Look up": "reference metrics benchmarks ../benchmarks/README architecture ../CHANGELOG",
}


def add_sidebar(app, name, source):
    if name == root_doc:
        for caption, pages in SIDEBAR.items():
            entries = "\n".join(f"docs/{page}" for page in pages.split())
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def add_front_page(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", add_sidebar)
    app.connect("build-finished", add_front_page)
