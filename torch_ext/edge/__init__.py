"""Profiles exported models, and maps their ops back to the modules and lines of the Python source."""

from ._dump_profile import load_etdump
from ._lite import profile
from ._runner import profile_program

__all__ = ["load_etdump", "profile", "profile_program"]
