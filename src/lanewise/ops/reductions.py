"""Ops along axes of one tensor: reductions, scans, sorts and softmax."""

from collections.abc import Sequence
from typing import Any

import torch

from lanewise.core.batched import Batched
from lanewise.core.dim import Dim
from lanewise.core.primitives import along, check_whole
from lanewise.core.registry import lowering, op_of, rule
from lanewise.core.tensor import Tensor
from lanewise.ops.layout import any_batched, labelled, lane_axis
from lanewise.ops.products import Product
from lanewise.ops.signatures import axis_argument, keeps_axes, with_argument

# What ``along`` takes, with any number of axes and with just one.
ALONG_SEVERAL = frozenset({"sum", "mean", "amax", "amin", "logsumexp", "any", "all"})
ALONG_ONE = frozenset({"prod", "argmax", "argmin", "softmax"})


@rule(along, primitive=True, fresh=True)
def _along(_: Any, name: str, value: Batched, axes: tuple[Dim | int, ...]) -> Batched:
    check_whole(axes)
    if isinstance(value, Product) and value.pending and name in ("sum", "mean"):
        total = value.summed(axes)
        if name == "mean":
            for axis in axes:
                total.data = total.data / (axis.size if type(axis) is Dim else value.shape[axis])
        return total
    place = {dim: position for position, dim in enumerate(value.dims)}
    count = len(place)
    positions = [place.pop(axis) if isinstance(axis, Dim) else count + axis for axis in axes]
    data = getattr(torch, name)(value.data, positions if positions[1:] else positions[0])
    return Batched(data, value.dims if name == "softmax" else tuple(place))


def _usable(args: tuple, kwargs: dict[str, Any]) -> bool:
    return bool(args) and isinstance(args[0], Batched) and not any_batched(args[1:], kwargs)


def _on_axes(func: Any, args: tuple, kwargs: dict, place: int | str, axes: Any) -> Any:
    """Calls the function along an int or a sequence of a lane's axes."""
    value = args[0]
    count, ndim = len(value.dims), value.ndim
    if isinstance(axes, Sequence):
        shifted: Any = [count + lane_axis(axis, ndim) for axis in axes]
    else:
        shifted = count + lane_axis(axes, ndim)
    data = value.data if ndim else value.data.unsqueeze(-1)
    args, kwargs = with_argument((data, *args[1:]), kwargs, place, shifted)
    result = func(*args, **kwargs)
    if ndim:
        return labelled(result, value.dims)
    scalars = [
        x.reshape(value.data.shape) for x in ([result] if torch.is_tensor(result) else result)
    ]
    return labelled(scalars[0] if torch.is_tensor(result) else type(result)(scalars), value.dims)


@rule(
    *"""sum mean nansum nanmean amax amin any all logsumexp special_logsumexp std var std_mean
    var_mean count_nonzero linalg_vector_norm""".split(),
    fresh=True,
)
def _over_several(func: Any, *args: Any, **kwargs: Any) -> Any:
    if not _usable(args, kwargs):
        return NotImplemented
    value, name = args[0], op_of(func).name
    place, axes = axis_argument(func, args, kwargs)
    if place == "dim" and len(args) == 2 and isinstance(args[1], bool):  # std(x, unbiased)
        kwargs, args = {**kwargs, "unbiased": args[1]}, args[:1]
    if axes is None or (axes in ((), []) and name not in ("any", "all")):
        axes = range(max(value.ndim, 1))
    plain_sum = name == "sum" and len(args) + len(kwargs) == 1 + (place in (1, *kwargs))
    if plain_sum and isinstance(value, Product) and value.pending and value.ndim:
        listed = [
            lane_axis(a, value.ndim) for a in (axes if isinstance(axes, Sequence) else [axes])
        ]
        if len(set(listed)) == len(listed):
            return value.summed(listed)
    return _on_axes(func, args, kwargs, place, axes)


@rule(*"prod max min argmax argmin aminmax median nanmedian".split(), fresh=True)
def _over_one_or_all(func: Any, *args: Any, **kwargs: Any) -> Any:
    if not _usable(args, kwargs):
        return NotImplemented
    value, name = args[0], op_of(func).name
    place, axis = axis_argument(func, args, kwargs)
    if axis is not None:
        return _on_axes(func, args, kwargs, place, axis)
    count = len(value.dims)
    flat = value.data.flatten(count) if value.ndim else value.data.unsqueeze(-1)
    if name in ("max", "min"):
        return Batched(extreme(f"a{name}", flat), value.dims)
    if name in ("median", "nanmedian"):
        return Batched(_median_sharing_ties(func, flat), value.dims)
    result = func(flat, dim=-1, **({"dtype": kwargs["dtype"]} if "dtype" in kwargs else {}))
    if keeps_axes(func, args, kwargs):
        ones = (..., *[None] * value.ndim)
        result = (
            result[ones] if torch.is_tensor(result) else type(result)([x[ones] for x in result])
        )
    return labelled(result, value.dims)


@lowering("prod")
def _prod_of_all(_: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Over everything, two zeros give a gradient of zero, even beside a NaN."""
    if args or kwargs or not isinstance(input, Tensor) or not input.requires_grad:
        return NotImplemented
    flat = input.flatten()
    is_stuck = ((flat == 0).sum() > 1) & ~flat.isfinite().all()
    return torch.where(is_stuck, flat.detach(), flat).prod(0)


def extreme(name: str, flat: torch.Tensor) -> torch.Tensor:
    """``amax`` or ``amin`` along the last axis, with the gradient of ``max()``: ties share it, and
    so do NaNs."""
    if not flat.requires_grad or not torch.is_grad_enabled():
        return getattr(flat, name)(-1)
    # Through where(), since amax would pass a cotangent that is NaN to all the elements.
    is_best, nans = flat == getattr(flat.detach(), name)(-1, keepdim=True), flat.isnan()
    best = getattr(flat.where(is_best, -torch.inf if name == "amax" else torch.inf), name)(-1)
    count = nans.sum(-1)
    return torch.where(count > 0, flat.where(nans, 0).sum(-1) / count.clamp_min(1), best)


def _median_sharing_ties(func: Any, flat: torch.Tensor) -> torch.Tensor:
    if not flat.shape[-1]:
        return func(flat.new_empty(0)).expand(flat.shape[:-1]) + flat.sum(-1)
    middle = func(flat.detach(), -1, True).values
    if not flat.requires_grad:
        return middle.squeeze(-1)
    ties = (flat == middle) | (flat.isnan() & middle.isnan())
    return flat.masked_fill(~ties, -torch.inf).amax(-1)


@rule(
    *"""softmax log_softmax special_softmax special_log_softmax cumsum cumprod cummax cummin
    logcumsumexp sort argsort topk kthvalue mode glu""".split(),
    fresh=True,
)
@rule("cumsum_", "cumprod_")
def _over_one(func: Any, *args: Any, **kwargs: Any) -> Any:
    if not _usable(args, kwargs):
        return NotImplemented
    place, axis = axis_argument(func, args, kwargs)
    return _on_axes(func, args, kwargs, place, -1 if axis is None else axis)
