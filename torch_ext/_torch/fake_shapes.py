"""The results of ops for which torch has no rule on fake tensors. Most of them only a Mac runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
_IN_PLACE = ("aten::_fused_sgd_", "aten::_fused_sgd_.tensor_lr", "aten::_fused_adam_.tensor_lr")


def _linear(data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch would give a view of a product, which is not what Metal's one kernel returns."""
    if data.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            f"linear(): input and weight shapes cannot be multiplied ({data.shape}, {weight.shape})"
        )
    return data.new_empty((*data.shape[:-1], *weight.shape[:-1]))


def _linear_backward(data: Tensor, grad: Tensor, weight: Tensor, wanted: list[bool]) -> tuple[Any, ...]:
    return _gradients(grad, (data.shape, weight.shape, weight.shape[:-1]), wanted)


def _gradients(like: Tensor, shapes: tuple[Any, ...], wanted: list[bool]) -> tuple[Any, ...]:
    return tuple(
        like.new_empty(shape) if wants else None for shape, wants in zip(shapes, wanted, strict=True)
    )


def _convolution(
    data: Tensor, weight: Tensor, bias: Any, padding: Any, stride: Any, dilation: Any, groups: int
) -> Any:
    return _aten.convolution.default(
        data, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups
    )


def _convolution_backward(data: Tensor, grad: Tensor, weight: Tensor, *settings: Any) -> tuple[Any, ...]:
    return _gradients(grad, (data.shape, weight.shape, weight.shape[:1]), settings[-1])


def inner_call_on_a_mac(op: Any, args: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """The op of Metal's own that a convolution calls, with its arguments. torch's fake rule would hide it."""
    if op is _aten.convolution.default and args[0].is_mps and not args[6]:
        return _aten._mps_convolution.default, (*args[:3], args[4], args[3], args[5], args[8])
    if op is _aten.convolution_backward.default and args[0].is_mps and not args[7]:
        return _aten.mps_convolution_backward.default, (
            args[1],
            args[0],
            args[2],
            args[5],
            args[4],
            args[6],
            *args[9:],
        )
    return None


def _lstm(data: Tensor, state: list[Tensor], weights: list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    _, layers, _, _, is_bidirectional, is_batch_first = settings
    steps, batch = data.shape[1::-1] if is_batch_first else data.shape[:2]
    width = state[0].shape[2] * (1 + is_bidirectional)
    # The last three are kept for backward: the gates, the cell states, and the inner layers' outputs.
    kept = (layers, steps, batch, 4 * width), (layers, steps, batch, width), (layers - 1, steps, batch, width)
    return tuple(map(data.new_empty, [(*data.shape[:2], width), state[0].shape, state[1].shape, *kept]))


def _lstm_backward(*args: Any) -> tuple[Any, ...]:
    data, _, state, weights = args[5:9]
    return data.new_empty(data.shape), *(
        [each.new_empty(each.shape) for each in own] for own in (state, weights)
    )


SHAPES: dict[str, Callable[..., Any]] = {
    "aten::linear": _linear,
    "aten::linear_backward": _linear_backward,
    "aten::max_pool2d_backward": lambda grad, data, *_: data.new_empty(data.shape),
    "aten::_mps_convolution": _convolution,
    "aten::mps_convolution_backward": _convolution_backward,
    **dict.fromkeys(_IN_PLACE, lambda *_, **__: None),
    "aten::_nested_tensor_from_mask_left_aligned": lambda *_: False,  # so an encoder keeps its padding
    "aten::_lstm_mps": _lstm,
    "aten::lstm_mps_backward": _lstm_backward,
}
