import sys
from pathlib import Path

from torch_ext import __version__

sys.path.insert(0, str(Path(__file__).parent / "_extensions"))

project = "torch_ext"
release = __version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon", "registries"]
autodoc_typehints = "description"
autodoc_member_order = "bysource"
templates_path = ["_templates"]
# On macOS, the pages of two names that differ only in case would share a file.
autosummary_filename_map = {
    "torch_ext.profile": "torch_ext.profile-capture",
    "torch_ext.mps.stream": "torch_ext.mps.stream_function",
}
napoleon_use_ivar = True
html_show_copyright = False
html_theme_options = {"page_width": "1150px", "code_font_size": "0.75em"}
