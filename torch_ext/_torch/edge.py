"""What the edge profilers need of torch's private API. Without it, only that one profiler fails."""

from typing import Any


def lite_module(module: Any) -> Any:
    """The lite interpreter's own object inside ``module``, or None."""
    import torch

    inner = getattr(module, "_c", module)
    return inner if isinstance(inner, getattr(torch._C, "LiteScriptModule", ())) else None


def flat_inputs(inputs: Any) -> list[Any]:
    """In the order in which torch.export takes them."""
    from torch.utils._pytree import tree_leaves

    return tree_leaves(inputs)
