"""Runs at the end of every ``import torch``, so with no variable set it must import next to nothing."""

import os

from ._torch import emulator_variables


def load() -> None:
    emulator_variables.fallback = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "")
    if os.environ.get("TORCH_EXT_EMULATE_MPS"):
        from .emulator import start_from_environment

        start_from_environment()
    if os.environ.get("TORCH_EXT_PROFILER_PORT"):
        from .remote import serve_from_environment

        serve_from_environment()
