"""A call that a switch of greenlets interrupts has a span for each stretch in which it ran."""

import numpy as np
import pyarrow as pa

from .columns import text

RESUMED = '{"resumed": true}'  # the attributes of each span but the first


def without_resumed(events: pa.Table, chosen: np.ndarray) -> np.ndarray:
    """Of the chosen rows, those that begin a call."""
    attributes = text(events, "attributes")
    return chosen & ~attributes.among(RESUMED) if RESUMED in attributes.values else chosen
