"""Losses: computed for every element at once, and then reduced within each lane."""

from typing import Any

import torch

from lanewise.core.batched import Batched, as_batched, dims_of
from lanewise.core.registry import op_of, rule
from lanewise.ops.layout import Value, folded, unfolded

_NONE, _MEAN = 0, 1

_REDUCTION_AT = {
    **dict.fromkeys(
        "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss kl_div".split(), 2
    ),
    "binary_cross_entropy": 3,
    "binary_cross_entropy_with_logits": 4,
    "poisson_nll_loss": 5,
}


def _lane_sum(value: Batched) -> torch.Tensor:
    return value.data.flatten(len(value.dims)).sum(-1) if value.ndim else value.data


@rule(*_REDUCTION_AT, fresh=True)
def _elementwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    position = _REDUCTION_AT[op_of(func).name]
    tensors = [arg for arg in args if isinstance(arg, Batched | torch.Tensor)]
    if (
        len(args) <= position
        or args[0].shape != args[1].shape
        or len({x.dtype for x in tensors}) > 1
    ):
        return NotImplemented
    dims, rank = dims_of(tensors), args[0].ndim
    operands = [x.aligned(dims, rank) if isinstance(x, Batched) else x for x in args]
    operands[:2] = (as_batched(x).expanded(dims) for x in args[:2])
    reduction, operands[position] = operands[position], _NONE
    losses = Batched(func(*operands, **kwargs), dims)
    if reduction == _NONE:
        return losses
    total = _lane_sum(losses)
    return Batched(total / losses.shape.numel() if reduction == _MEAN else total, dims)


@rule("cross_entropy_loss", "nll_loss_nd", fresh=True)
def _by_class(
    func: Any,
    input: Value,
    target: Value,
    weight: Any = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    *rest: Any,
) -> Any:
    own = input.shape[: int(input.ndim > 1)]
    soft = target.dtype.is_floating_point
    if isinstance(weight, Batched) or not input.ndim or target.shape[: len(own)] != own:
        return NotImplemented
    if target.ndim != input.ndim - (not soft):
        return NotImplemented
    dims = dims_of((input, target))
    labels = folded(target, dims, len(own))
    data = func(folded(input, dims, len(own)), labels, weight, _NONE, ignore_index, *rest)
    losses = unfolded(data, dims, own)
    if reduction != _MEAN:
        return losses if reduction == _NONE else Batched(_lane_sum(losses), dims)
    if soft:
        return Batched(_lane_sum(losses) / losses.shape.numel(), dims)
    counted = labels != ignore_index
    shares = counted if weight is None else weight[labels.where(counted, 0).long()] * counted
    return Batched(_lane_sum(losses) / _lane_sum(unfolded(shares, dims, own)), dims)
