"""The steps inside the two ops that a transformer runs in eval mode, whose memory grows as length squared.

Each allocates and frees in the order that torch's kernel does, and calls the same products.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

_aten = torch.ops.aten


def _linear(data: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, data.reshape(-1, data.shape[-1]), weight.t()).view(*data.shape[:-1], -1)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    batch, length, _ = query.shape
    projected = torch.mm(query.reshape(-1, width), qkv_weight.t())
    parts = projected.clone().view(3, batch * heads, length, width // heads)
    del projected
    scores = torch.bmm(parts[0], parts[1].transpose(1, 2))
    if mask is not None:
        mask = mask.to(torch.bool)
        scores = scores.clone()
    torch.bmm(scores, parts[2], out=parts[0])
    weights = scores.view(batch, heads, length, length) if needs_weights else None
    del scores
    result = _linear(parts[0].clone().view(batch, length, width), out_weight, out_bias)
    return result, weights.sum(1) if weights is not None and averages_weights else weights


def _encoder_layer(data: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    attention, (_, is_norm_first, epsilon), norms = rest[:4], rest[4:7], rest[7:11]
    first, second, mask = rest[11:13], rest[13:15], [*rest[15:], None][0]

    def norm(tensor: Tensor, is_due: bool, place: int) -> Tensor:
        return layer_norm(tensor, [width], norms[place], norms[place + 1], epsilon) if is_due else tensor

    x = norm(data, is_norm_first, 0)
    x = _aten._native_multi_head_attention.default(x, x, x, width, heads, *attention, mask, False)[0]
    x = residual = norm(x, not is_norm_first, 0)
    x = norm(x, is_norm_first, 2)
    x = _linear(_aten._addmm_activation(first[1], x.view(-1, width), first[0].t()), *second)
    return norm(x.view_as(residual), not is_norm_first, 2)


STEPS = {
    _aten._native_multi_head_attention.default: _attention,
    _aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
