"""A program written against a released version keeps working."""

import json
from pathlib import Path

from package import surface

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())


def takes_every_call(released, present):
    """New parameters need a default, and may not move a positional one."""

    def positional(parameters):
        return [name for name, kind, _ in parameters if kind.startswith("POSITIONAL")]

    added = [parameter for parameter in present if parameter not in released]
    return (
        all(parameter in present for parameter in released)
        and positional(present)[: len(positional(released))] == positional(released)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_every_released_name_is_there_and_takes_the_same_calls():
    present = surface.names()
    assert sorted(set(RELEASED["names"]) - set(present)) == []
    functions = {name: released for name, released in RELEASED["names"].items() if released is not None}
    assert [
        name for name, released in functions.items() if not takes_every_call(released, present[name])
    ] == []


def test_every_released_flag_is_there():
    assert sorted(set(RELEASED["flags"]) - set(surface.flags())) == []
