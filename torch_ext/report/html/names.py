"""Names as the page shows them."""

from ...analysis.recorded import Recorded
from ...events.units import shortened
from ..text import printable

_LONGEST_NAME = 300


def short_name(name: str) -> str:
    return shortened(printable(name), _LONGEST_NAME)


def module_classes(recorded: Recorded) -> dict[str, str]:
    """By path. Each capture is asked, since the ranks of a pipeline hold different modules."""
    listed = (capture.metadata.extra.get("module_classes") for capture in recorded.captures)
    classes = {path: name for own in listed if isinstance(own, dict) for path, name in own.items()}
    return {path: short_name(str(name)) for path, name in classes.items()}
