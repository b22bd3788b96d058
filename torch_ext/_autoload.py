"""Runs at the end of every ``import torch``, so with no variable set it must import nothing."""

import os

# A Mac reads this variable while torch loads, so the emulator must ignore a later change.
fallback_at_import: str | None = None


def load() -> None:
    global fallback_at_import
    fallback_at_import = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "")
    if os.environ.get("TORCH_EXT_EMULATE_MPS"):
        from .emulator import start_from_environment

        start_from_environment()
    if os.environ.get("TORCH_EXT_PROFILER_PORT"):
        from .remote import serve_from_environment

        serve_from_environment()
