"""What a .pte file says of one method: its inputs, its outputs and its instructions."""

from typing import NamedTuple

import numpy as np

from ..formats.identify import identify
from ._flatbuffer import DamagedError, Tables

# Places of fields, and members of unions, in ExecuTorch's program.fbs.
_PLANS = 1
_PLAN_NAME, _VALUES, _INPUTS, _OUTPUTS, _CHAINS, _OPERATORS, _DELEGATES = 0, 2, 3, 4, 5, 6, 7
_CHAIN_INSTRUCTIONS = 2
_SCALAR_TYPE, _SIZES, _DIM_ORDER, _DYNAMISM = 0, 2, 3, 8
_VALUE_KINDS = {1: "None", 2: "int", 3: "bool", 4: "float", 5: "tensor", 6: "str"}
_KERNEL_CALL, _DELEGATE_CALL, _TENSOR = 1, 2, 5
_DTYPES = dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"))) | {
    9: "complex64",
    10: "complex128",
    11: "bool",
    15: "bfloat16",
    27: "uint16",
    28: "uint32",
    29: "uint64",
}


class Value(NamedTuple):
    kind: str  # tensor, int, bool, float, str, None or list
    dtype: str | None = None
    shape: tuple[int, ...] = ()  # upper bounds, if it is dynamic
    dim_order: tuple[int, ...] = ()
    dynamic: bool = False


class Instruction(NamedTuple):
    is_delegate: bool
    name: str  # a backend, or a kernel without its namespace
    tensors: list[Value]  # its inputs and outputs


class Plan(NamedTuple):
    inputs: list[Value]
    outputs: list[Value]
    instructions: dict[int, Instruction]  # the calls, without the jumps and moves between them


def read_plan(data: bytes, method: str, label: str) -> Plan:
    if data[4:6] != b"ET":
        raise ValueError(
            f"{label} is not an ExecuTorch program: it is {identify(data)}. "
            "Pass the .pte file: the buffer of what to_executorch() returned."
        )
    try:
        _, plans = Tables.root(data).table_lists(_PLANS)
        names = _each(plans, _PLAN_NAME)
        if method in names:
            return _decode(plans.take([names.index(method)]))
    except (DamagedError, IndexError):
        raise ValueError(f"{label} is truncated or damaged. Export it or copy it again.") from None
    raise ValueError(f"{label} has no method {method!r}. Pass method= one of: {', '.join(map(repr, names))}")


def _decode(plan: Tables) -> Plan:
    values = _values(plan.table_lists(_VALUES)[1])
    inputs, outputs = ([values[i] for i in plan.scalar_lists(f, np.int32)[0]] for f in (_INPUTS, _OUTPUTS))
    operators = plan.table_lists(_OPERATORS)[1]
    kernels = [
        ".".join(filter(None, (name.rpartition("::")[2], overload)))
        for name, overload in zip(_each(operators, 0), _each(operators, 1), strict=True)
    ]
    backends = _each(plan.table_lists(_DELEGATES)[1], 0)
    listed = plan.table_lists(_CHAINS)[1].take([0]).table_lists(_CHAIN_INSTRUCTIONS)[1]
    instructions = {}
    for member, names in ((_KERNEL_CALL, kernels), (_DELEGATE_CALL, backends)):
        rows, calls = _members(listed, member)
        for row, callee, arguments in zip(
            rows, calls.scalars(0, np.int32), calls.scalar_lists(1, np.int32), strict=True
        ):
            tensors = [values[i] for i in arguments if values[i].kind == "tensor"]
            instructions[row] = Instruction(member == _DELEGATE_CALL, names[callee], tensors)
    return Plan(inputs, outputs, instructions)


def _values(listed: Tables) -> list[Value]:
    values = [Value(_VALUE_KINDS.get(kind, "list")) for kind in listed.scalars(0, np.uint8).tolist()]
    rows, tensors = _members(listed, _TENSOR)
    for row, dtype, shape, order, dynamism in zip(
        rows,
        tensors.scalars(_SCALAR_TYPE, np.int8).tolist(),
        tensors.scalar_lists(_SIZES, np.int32),
        tensors.scalar_lists(_DIM_ORDER, np.uint8),
        tensors.scalars(_DYNAMISM, np.int8).tolist(),
        strict=True,
    ):
        values[row] = Value("tensor", _DTYPES.get(dtype), tuple(shape), tuple(order), dynamism != 0)
    return values


def _members(unions: Tables, member: int) -> tuple[list[int], Tables]:
    """Of tables that hold only a union, the rows in which it is ``member``, and its table for each."""
    chosen = np.flatnonzero(unions.scalars(0, np.uint8) == member)
    rows, tables = unions.take(chosen).tables(1)
    return chosen[rows].tolist(), tables


def _each(tables: Tables, field: int) -> list[str]:
    return [value or "" for value in tables.strings(field).to_list()]
