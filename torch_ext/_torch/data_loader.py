"""What we use of the DataLoader's insides, to record its workers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.utils.data

from .patching import Undo, require

Fetch = Callable[..., Any]


def wrap_fetches(undo: Undo, wrap: Callable[[Fetch], Fetch]) -> None:
    """Each worker that starts from now on fetches its batches with ``wrap(fetch)``. It must be picklable."""
    data: Any = torch.utils.data
    start = inspect.unwrap(data.dataloader._MultiProcessingDataLoaderIter.__init__).__code__
    require("_worker_loop" in start.co_names and data._utils.worker._worker_loop, "workers run _worker_loop")
    require(data._DatasetKind.create_fetcher and data._utils.fetch._BaseDatasetFetcher.fetch, "workers fetch")
    undo.patch(data._utils.worker, "_worker_loop", functools.partial(_run_worker, wrap))


def _run_worker(wrap: Callable[[Fetch], Fetch], *args: Any, **options: Any) -> None:
    data: Any = torch.utils.data
    create_fetcher = data._DatasetKind.create_fetcher

    def create_wrapped_fetcher(*args: Any, **options: Any) -> Any:
        fetcher = create_fetcher(*args, **options)
        fetcher.fetch = wrap(fetcher.fetch)
        return fetcher

    data._DatasetKind.create_fetcher = staticmethod(create_wrapped_fetcher)
    # This is torch's own again: a forked child ends the capture that it inherits, and a spawned one has none.
    data._utils.worker._worker_loop(*args, **options)
