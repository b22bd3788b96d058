"""``torch.profiler`` with our recorder behind it. Every name but ``profile`` is torch's own."""

import sys
from typing import TYPE_CHECKING, Any

import torch.profiler as _theirs

from . import profiler as profiler
from ._profile import profile as profile
from ._submodules import TorchSubmodules

if TYPE_CHECKING:
    from torch.profiler import DeviceType as DeviceType
    from torch.profiler import ExecutionTraceObserver as ExecutionTraceObserver
    from torch.profiler import ProfilerAction as ProfilerAction
    from torch.profiler import ProfilerActivity as ProfilerActivity
    from torch.profiler import kineto_available as kineto_available
    from torch.profiler import record_function as record_function
    from torch.profiler import schedule as schedule
    from torch.profiler import supported_activities as supported_activities
    from torch.profiler import tensorboard_trace_handler as tensorboard_trace_handler

__all__ = list(_theirs.__all__)

# A new list, as another thread may be walking the old. It is first, or a nested module would be run twice.
sys.meta_path = [TorchSubmodules(), *sys.meta_path]


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(_theirs, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_theirs, name)


def __dir__() -> list[str]:
    return sorted(__all__)
