"""``torch-ext report``, and the summary that other commands print."""

import argparse
import dataclasses
import sys
import textwrap
from typing import Any, TextIO

import pyarrow as pa

from ..report import text
from ..report.overview import Overview
from ..result import Profile
from .files import check_destination, open_profile
from .terminal import OK, as_flags, progress, say, say_json, styled

ROW_LIMIT = 15
_TITLES = {"memory": "Live at the peak of memory", "device": "Device events"}


def execute(arguments: argparse.Namespace) -> int:
    if arguments.html is not None:
        check_destination(arguments.html, arguments.paths)
    show(open_profile(arguments.paths), arguments, sys.stdout, {})
    return OK


def show(
    profile: Profile,
    arguments: argparse.Namespace,
    stream: TextIO,
    saved: dict[str, str],
    more: dict[str, Any] | None = None,
) -> None:
    """Prints the summary, and writes the page if asked. ``saved`` names files; ``more`` goes into JSON."""
    with progress("Summarizing"):
        if arguments.html is not None:
            profile.export_html(arguments.html)
            saved = saved | {"html": arguments.html}
        overview = Overview.of(profile)
        tables = _tables(profile, overview, arguments.by, arguments.sort_by)
        findings = profile.findings()
    if arguments.json:
        limit = None if arguments.row_limit is None or arguments.row_limit < 0 else arguments.row_limit
        fields: dict[str, Any] = {
            "verdict": overview.verdict(),
            "summary": profile._summary(),
            "findings": list(map(dataclasses.asdict, findings)),
            "notes": profile._metadata.all_notes(),
            "metadata": profile.metadata,
            "tables": {by: table.slice(0, limit).to_pylist() for by, table in tables.items()},
        }
        if "profile_memory" in profile._metadata.options:
            fields["peak_memory"] = profile.peak_memory()
        return say_json(fields | saved | (more or {}), stream)

    headline, *details = (_wrapped(sentence) for sentence in overview.verdict())
    lines = [styled(headline, "bold", stream), *details, profile._summary()]
    for by, table in tables.items():
        *body, last = text.render_totals(
            table, by, ROW_LIMIT if arguments.row_limit is None else arguments.row_limit
        ).split("\n")
        title = styled(_TITLES.get(by, f"By {by}"), "bold", stream)
        lines += ["", title, *body, as_flags(last) if last.startswith("... and") else last]
    if advice := text.render_advice(profile._metadata.all_notes(), findings, profile._metadata).strip("\n"):
        lines += ["", as_flags(advice)]
    lines += [""] * bool(saved) + [saved_line(what, path) for what, path in saved.items()]
    say("\n".join(lines), stream)


def saved_line(what: str, path: str) -> str:
    return f"Saved the {'page' if what == 'html' else 'profile'} to {text.printable(path)}"


def _wrapped(sentence: str) -> str:
    return textwrap.fill(text.printable(sentence), 110, break_long_words=False, break_on_hyphens=False)


def _tables(
    profile: Profile, overview: Overview, views: list[str] | None, sort_by: str | None
) -> dict[str, pa.Table]:
    if views:
        return {by: profile.totals(by, sort_by) for by in views}
    tables = {
        "step": overview.steps,
        "op": profile.totals("op", sort_by) if sort_by else overview.ops,
        "module": overview.modules,
        "device": overview.devices,
        "memory": profile.totals("memory") if "profile_memory" in profile._metadata.options else None,
        "rank": overview.ranks,
    }
    return {by: table for by, table in tables.items() if table is not None and (len(table) or by == "op")}
