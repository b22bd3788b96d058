"""XProf's own converters."""

import json
from pathlib import Path

from xprof.convert import raw_to_tool_data


def xspaces(folder):
    return sorted(map(str, Path(folder).rglob("*.xplane.pb")))


def convert(path, tool):
    data, _ = raw_to_tool_data.xspace_to_tool_data([path], tool, {"use_saved_result": False})
    assert data is not None, f"XProf could not make its {tool}"
    return json.loads(data)


def records(table):
    names = [column["id"] for column in table["cols"]]
    return [dict(zip(names, (cell["v"] for cell in row["c"]), strict=True)) for row in table.get("rows", [])]


def timeline(path):
    """The trace viewer's events, each with the names of its process and its thread."""
    events = [event for event in convert(path, "trace_viewer")["traceEvents"] if event]
    names = {
        (e["pid"], e.get("tid")): e["args"].get("name")
        for e in events
        if e["name"].endswith("_name") and e["ph"] == "M"
    }
    return [
        event | {"process": names[event["pid"], None], "thread": names[event["pid"], event["tid"]]}
        for event in events
        if event["ph"] != "M"
    ]


def op_statistics(path):
    return {row["operation"]: row for row in records(convert(path, "framework_op_stats")[1])}


def step_times(path):
    tables = [table for table in convert(path, "overview_page") if table.get("cols")]
    return records(next(table for table in tables if table["cols"][0]["id"] == "stepnum"))
