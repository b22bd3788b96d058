"""The report as one page that works offline.

The charts are drawn by the page's own script: the charting libraries are each larger than the page may be.
"""

import base64
import hashlib
import json
from importlib.resources import files
from string import Template

from ...analysis.recorded import Recorded
from .content import Content

_MOST_DATA_BYTES = 1_800_000
_MOST_ROWS = 4000
_SCRIPTS = ("common.js", "table.js", "charts.js", "flame.js", "page.js")


def render_page(recorded: Recorded) -> str:
    content, rows = Content(recorded), _MOST_ROWS
    while len(data := _embedded(content.as_data(rows)).encode()) > _MOST_DATA_BYTES and rows > 1:
        rows //= 2
    script = '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS))
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.decode(),
    )


def _embedded(data: object) -> str:
    """JSON with no "<", so that no name can end the element that holds it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")
