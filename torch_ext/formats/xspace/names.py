"""XProf reads meaning into names. These give ours the meaning that they should have, and no other."""

import json
import re

import pyarrow as pa
import pyarrow.compute as pc

# It takes "a:b" for an op, "train..." and "test..." for steps, and the rest for input, copies or overhead.
_MEANINGFUL = (
    r"^([^:]*:([^:]|$)|train|test|TraceContext|Eager|FunctionRun"
    r"|Memory(A|Dea)llocation$|(?i:iterator|memcpy))"
)
_OP_TYPE = re.compile(r"[A-Z_]\w*|[a-z_][a-z0-9_]*", re.ASCII)
_XPROF_STATS = (
    "group_id",
    "step_name",
    "step_num",
    "tf_op",
    "long_name",
    "is_eager",
    "correlation_id",
    "flow",
)
_OUR_STATS = ("module", "op", "device", "shapes", "dtypes", "stack", "flops", "label", "unfinished", "cut")
_STATS_IN_USE = frozenset(_XPROF_STATS + _OUR_STATS)


def event_names(names: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The names that XProf's analyses see, and those that it displays where they differ."""
    differs = pc.match_substring_regex(names, _MEANINGFUL)
    return pc.if_else(differs, pc.binary_join_element_wise("torch::", names, ""), names), pc.if_else(
        differs, names, None
    )


def framework_op(name: str, module: str | None, is_backward: bool) -> str:
    """``aten::addmm`` in ``model.fc1`` gives ``model/fc1/addmm:addmm``: a path, then a type."""
    kind = _plain(name.removeprefix("aten::").replace("autograd::engine::", "")) or "op"
    scopes = [*(["backward"] if is_backward else []), *(module.split(".") if module else [])]
    path = "/".join([*map(_plain, scopes), kind])
    # With no type given, XProf takes the last part of the path, however it is spelled.
    fits = _OP_TYPE.fullmatch(kind) and (kind.islower() or re.fullmatch(r"[^\W_][\w/]*", path, re.ASCII))
    return f"{path}:{kind if fits else ''}"


def attributes(value: str) -> dict[str, object]:
    """The ``attributes`` column as stats. A key that XProf would act on or hide gets an underscore."""
    try:
        fields = json.loads(value)
    except (ValueError, RecursionError):
        fields = value
    fields = fields if isinstance(fields, dict) else {"attributes": fields}
    return {
        f"{key}_" if key in _STATS_IN_USE or key.startswith("_") else key: item
        for key, item in fields.items()
    }


def _plain(part: str) -> str:
    return re.sub(r"\W+", "_", part)
