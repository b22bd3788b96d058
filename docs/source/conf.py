from torch_ext import __version__

project = "torch_ext"
release = __version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
autodoc_typehints = "description"
autodoc_member_order = "bysource"
templates_path = ["_templates"]
# Two names that differ only in case would share a file on macOS.
autosummary_filename_map = {"torch_ext.profile": "torch_ext.profile-capture"}
napoleon_use_ivar = True
html_show_copyright = False
html_theme_options = {"page_width": "1150px"}
# On a Mac's file system, the page of stream() would otherwise be the same file as that of Stream.
autosummary_filename_map = {"torch_ext.mps.stream": "torch_ext.mps.stream_function"}
