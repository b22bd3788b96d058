"""Mends the JSON that torch writes: it copies names and arguments between quotes without escaping them."""

import functools
import json
import re
from collections.abc import Iterator

from ..json_columns import LONE_SURROGATE

_NAME_OPENS = re.compile(r'"name"\s*:\s*"')
_NAME_CLOSES = re.compile(r'"\s*,\s*"(?:pid|ph|tid|ts|cat)"\s*:\s*[-\d"]')
_NAME_WITH_BACKSLASH = re.compile(r'"name": "([^"\\]*\\[^"]*)"(?=,\s*"pid")')
_LONGEST_NAME = 1 << 16
_ARGUMENTS = re.compile(r',\s*"args"\s*:')
_VALID_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4})*"'
# A quote ends a string only where JSON could go on from it.
_GOES_ON = r'(?=\s*(?::\s*[-\w"\[{,}]|,\s*[-\d"\[{}]|[\]}]\s*(?:[,\]}]|\Z)))'
_TOKEN = re.compile(
    rf'(?P<valid>{_VALID_STRING}){_GOES_ON}|"(?P<raw>.*?)(?:"{_GOES_ON}|\Z)'
    r"|(?P<value>-?\b(?i:inf(?:inity)?|nan)\b)|(?P<missing>:)(?=\s*[,}])|,(?=\s*[\]}])",
    re.DOTALL,
)


def repairs(event: str) -> Iterator[str]:
    """Ever bolder readings of one event that is not valid JSON."""
    named = _with_name_escaped(event)
    yield named
    yield mend(named)
    yield mend(event)


def with_paths_escaped(events: str) -> str:
    """Mends many events at once: on Windows, every Python frame's name has bare backslashes."""
    return _NAME_WITH_BACKSLASH.sub(lambda name: f'"name": {_quoted(name[1])}', events)


def without_arguments(event: str) -> str:
    arguments = _ARGUMENTS.search(event)
    return event[: arguments.start()] + "}" if arguments else event


def end_of_name(text: str, start: int, end: int) -> int:
    """Where the name that begins between ``start`` and ``end`` ends, if in the same event. Else ``start``."""
    opening = _NAME_OPENS.search(text, start, end)
    closing = opening and _NAME_CLOSES.search(text, opening.end(), opening.end() + _LONGEST_NAME)
    if opening and closing and text.find('"ph"', opening.end(), closing.start()) < 0:
        return closing.end()
    return start


def mend(text: str) -> str:
    """Escapes every string that needs it, drops trailing commas, and makes null of inf, nan and gaps."""

    def mended(token: re.Match[str]) -> str:
        if token.lastgroup == "raw":
            return _quoted(token["raw"])
        return {"valid": token[0], "value": "null", "missing": ":null"}.get(str(token.lastgroup), "")

    return _TOKEN.sub(mended, text)


def _with_name_escaped(event: str) -> str:
    """A name may hold anything, but the key that follows it is known."""
    opening = _NAME_OPENS.search(event)
    closing = opening and _NAME_CLOSES.search(event, opening.end())
    if not opening or not closing:
        return event
    name = _quoted(event[opening.end() : closing.start()])
    return event[: opening.end() - 1] + name + event[closing.start() + 1 :]


@functools.lru_cache(maxsize=4096)
def _quoted(content: str) -> str:
    """Content that is properly escaped keeps its meaning. Any other is taken letter for letter."""
    try:
        content = json.loads(f'"{content}"')
    except ValueError:
        return json.dumps(content)
    return json.dumps(LONE_SURROGATE.sub("\ufffd", content))
