"""Weights that ``grad`` has spread over lanes, so that each lane gets a gradient of its own.

All lanes still hold the same memory. The forward pass uses that one copy; only the gradient is
computed by lane.
"""

from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from lanewise.core.batched import Batched, dims_of
from lanewise.core.torch_private import is_wrapped
from lanewise.ops.layout import folded, unfolded


def unspread(value: Any) -> torch.Tensor | None:
    """The one copy, if the value needs gradients and is broadcast along all of its dims."""
    if not isinstance(value, Batched) or not value.dims or not value.requires_grad:
        return None
    data, count = value.data, len(value.dims)
    if any(data.stride()[:count]) or not data.numel() or is_wrapped(data):
        return None
    if unpack_dual(data).tangent is not None:
        return None
    return data.detach()[(0,) * count]


class _Linear(torch.autograd.Function):
    """``x`` is lanes by rows by inputs, and ``weight`` is lanes by outputs by inputs."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x, weight)
        return x @ weight[0].t()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple:
        x, weight = (saved.to(grad.dtype) for saved in ctx.saved_tensors)
        of_x = None
        if ctx.needs_input_grad[0]:
            # A second derivative must reach each lane's own weight.
            of_x = _Linear.apply(grad, weight.mT) if torch.is_grad_enabled() else grad @ weight[0]
        if weight.stride(1) < weight.stride(2):
            return of_x, _outer_sum(x, grad).mT
        return of_x, _outer_sum(grad, x)


def _outer_sum(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return left.mT * right if left.shape[1] == 1 else left.mT @ right


def linear_of_shared(x: Batched, weight: Batched) -> Batched:
    """``x @ weight.T``."""
    dims = dims_of((x, weight))
    rows = folded(x, dims)
    matrix = rows.reshape(rows.shape[0], x.shape[:-1].numel(), x.shape[-1])
    data = _Linear.apply(matrix, folded(weight, dims))
    return unfolded(data.view(*rows.shape[:-1], weight.shape[0]), dims)
