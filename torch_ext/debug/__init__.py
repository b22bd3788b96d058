"""Tools for a job that is running."""

from . import profiler

__all__ = ["profiler"]
