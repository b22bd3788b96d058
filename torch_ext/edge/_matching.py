"""Tells whether an ETRecord belongs to the program that ran. Neither file names the other."""

from collections.abc import Iterator
from typing import NamedTuple

from ._etrecord import Method, Node, Shape
from ._program import Plan, Value

# Kernels that ExecuTorch's last passes put in, after the record's graph was taken.
_LATE_KERNELS = (
    *("et_view", "et_copy_index", "copy", "select_copy", "clone", "to_copy", "local_scalar_dense"),
    *("to_dim_order_copy", "clone_dim_order", "empty_dim_order", "h2d_copy", "d2h_copy"),
)
_FUSED_KERNELS = ("quantiz", "embedding_", "mixed_")
_MATRIX_PRODUCTS = ("linear", "addmm", "mm", "bmm")
# An XNNPACK op, and parts of the names of the graph's ops that can give rise to it.
_XNNPACK_ORIGINS = {
    "Max Pooling": ("max",),
    "Softmax": ("softmax", "attention"),
    "Sigmoid": ("sigmoid", "silu", "glu", "gelu"),
}


class Call(NamedTuple):
    """An instruction that the dump shows."""

    is_delegate: bool
    kernel: str | None  # None if it gave no name
    inner: tuple[str, ...] = ()  # what the delegate reported


def choose_method(
    record: dict[str, Method], asked: str | None, calls: dict[int, Call], plan: Plan | None
) -> str:
    """Names the record's method that these calls came from. Raises ValueError for none, or several."""
    if asked is not None and asked not in record:
        names = ", ".join(map(repr, record))
        raise ValueError(
            f"The ETRecord has no method {asked!r}, only {names}. "
            "Pass one of these as method=, or the ETRecord that was saved with this program."
        )
    names_tried = list(record) if asked is None else [asked]
    reasons = {name: next(_mismatches(record[name], calls, plan), None) for name in names_tried}
    fitting = [name for name, reason in reasons.items() if reason is None]
    if not fitting:
        detail = "; ".join(f"for {name!r}, {reason}" for name, reason in reasons.items())
        raise ValueError(
            f"The ETRecord is from another program, and would name the wrong layers: {detail}. "
            "Pass the ETRecord that was saved with this .pte, or leave it out to get times without modules."
        )
    if calls and any(record[name] != record[fitting[0]] for name in fitting):
        raise ValueError(
            f"The dump fits several methods of the ETRecord: {', '.join(map(repr, fitting))}. "
            "Pass the one that ran as method=."
        )
    return fitting[0]


def _mismatches(method: Method, calls: dict[int, Call], plan: Plan | None) -> Iterator[str]:
    if plan is not None:
        yield from _against_plan(method, plan)
        calls = {
            number: Call(is_delegate, name, calls[number].inner if number in calls else ())
            for number, (is_delegate, name, _) in plan.instructions.items()
        }
    for number, call in sorted(calls.items()):
        if method.conditional and number not in method.handles:
            continue  # a record maps no instruction inside a branch or a loop
        if call.is_delegate != (number in method.backends):
            ran = "a delegate call" if call.is_delegate else "a kernel"
            recorded = "none" if call.is_delegate else "a delegate call"
            yield f"instruction {number} is {ran}, where the record has {recorded}"
    for number in sorted(method.handles.keys() - calls.keys()):
        if calls and method.conditional.isdisjoint(method.handles[number]):
            yield f"the record has an instruction {number}, which the program lacks"
    yield from _against_kernels(method, calls)
    yield from _against_xnnpack(method, calls)


def _base(op: str) -> str:
    """One spelling for an op, its out variant and its in-place variant."""
    return op.partition(".")[0].strip("_")


def _comes_late(op: str) -> bool:
    return op in _LATE_KERNELS or any(mark in op for mark in _FUSED_KERNELS)


def _against_kernels(method: Method, calls: dict[int, Call]) -> Iterator[str]:
    for number, call in sorted(calls.items()):
        if call.is_delegate or call.kernel is None or _comes_late(_base(call.kernel)):
            continue
        if number not in method.handles:
            # Arithmetic on sizes and in-place ops may have no handle. Neither is an out variant.
            if call.kernel.endswith("out") and not method.conditional:
                yield f"instruction {number} is {call.kernel}, where the record has none"
            continue
        nodes = method.nodes_of(method.handles[number])
        if not call.kernel.endswith("out") and all(node.shape is None for node in nodes):
            continue  # arithmetic on sizes, which has other names in a graph
        ops = [_base(node.op) for node in nodes]
        # An op that a backend asked to keep whole, and then did not take, is split up later.
        was_split = any(method.uses[handle] > len(ops) for handle in method.handles[number])
        if ops and _base(call.kernel) not in ops and not was_split and not any(map(_comes_late, ops)):
            yield f"instruction {number} is {call.kernel}, where the record has {', '.join(ops)}"


def _against_xnnpack(method: Method, calls: dict[int, Call]) -> Iterator[str]:
    """Most programs are one delegate call, so what ran inside it is all there is to compare."""
    for number, call in calls.items():
        if method.backends.get(number) != "XnnpackBackend" or not call.inner:
            continue
        handles = method.handles.get(number, [])
        if any(handle not in method.nodes for handle in handles):
            continue
        # The other handles are split between this call and others, so their ops may have run elsewhere.
        certain = method.nodes_of([handle for handle in handles if method.uses[handle] == 1])
        for difference in _xnnpack_differences(call.inner, method.nodes_of(handles), certain):
            yield f"the delegate call at instruction {number} ran {difference}"


def _xnnpack_differences(ran: tuple[str, ...], nodes: list[Node], certain: list[Node]) -> Iterator[str]:
    convolutions = sum(name.startswith(("Convolution", "Deconvolution")) for name in ran)
    products = sum(name.startswith(("Fully Connected", "Batch Matrix Multiply")) for name in ran)
    # XNNPACK may run a batch norm as a convolution, and a 1x1 convolution as a matrix product.
    filters = [node for node in nodes if node.op == "convolution"]
    norms = sum("batch_norm" in node.op for node in nodes)
    pointwise = sum(set((node.weight or ())[2:]) <= {1} for node in filters)
    matrices = sum((node.op in _MATRIX_PRODUCTS) + 2 * ("attention" in node.op) for node in nodes)
    if (
        convolutions > len(filters) + norms
        or products > matrices + pointwise
        or convolutions + products > len(filters) + norms + matrices
        or convolutions + products < sum(node.op in ("convolution", *_MATRIX_PRODUCTS) for node in certain)
    ):
        yield (
            f"{convolutions} convolutions and {products} matrix products, "
            f"where the record has {len(filters)} and {matrices}"
        )
    for op, origins in _XNNPACK_ORIGINS.items():
        has_origin = any(origin in node.op for node in nodes for origin in origins)
        if not has_origin and any(name.startswith(op) for name in ran):
            yield f"{op}, which the record lacks"


def _against_plan(method: Method, plan: Plan) -> Iterator[str]:
    inputs = [value for value in plan.inputs if value.kind == "tensor"]
    if len(inputs) != len(method.inputs) or not all(map(_fits, method.inputs, inputs)):
        taken, recorded = [list(value.shape) for value in inputs], [list(shape) for shape in method.inputs]
        yield f"the program takes tensors of shapes {taken}, and the record {recorded}"
    for shape in method.outputs:
        if not any(_fits(shape, value) for value in plan.outputs):
            yield f"the record has an output of shape {list(shape)}, which the program lacks"
    for number, instruction in plan.instructions.items():
        handles = method.handles.get(number, [])
        nodes = method.nodes_of(handles)
        if instruction.is_delegate:
            if method.backends.get(number, instruction.name) != instruction.name:
                yield f"instruction {number} calls {instruction.name}, and not {method.backends[number]}"
        elif len(nodes) == 1 and method.uses[handles[0]] == 1:
            op, made = nodes[0].op, nodes[0].shape
            is_same_op = _base(op) == _base(instruction.name)
            if is_same_op and made and not any(_fits(made, value) for value in instruction.tensors):
                yield f"{instruction.name} at instruction {number} makes no tensor of shape {list(made)}"


def _fits(shape: Shape, value: Value) -> bool:
    return len(shape) == len(value.shape) and all(
        recorded in (None, size) for recorded, size in zip(shape, value.shape, strict=True)
    )
