"""Records calls that copy, view or cast elements without computing with them."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from lanewise.core.dim import Dim
from lanewise.core.primitives import arange, bind, order, pick, take
from lanewise.core.registry import name_of
from lanewise.core.strides import dense_strides, indexed_order, picked_strides
from lanewise.core.torch_private import no_torch_function
from lanewise.graph.calls import FIRST, Call
from lanewise.graph.tracing.reducing import check_whole
from lanewise.graph.tracing.site import Site, on_device, records
from lanewise.graph.tracing.views import Bound, Detached, Moved, Ordered, Picked, Reshaped, Step
from lanewise.ops.creation import CASTS


def _is_itself(site: Site) -> bool:
    return site.outcome.returned is site.outcome.operands[0]


def _viewed_or_copied(site: Site, input: torch.Tensor, step: Step, like: torch.Tensor) -> Any:
    if site.outcome.base_of(like) is None:
        return site.fresh(step.apply(site.builder, site.node(input)), like)
    with no_torch_function():
        strides = like.stride()
    return site.view(input, step, strides)


def _keeps_elements(site: Site) -> bool:
    return len(site.tensors) == 1 and site.form_of(site.like)[0] == site.symbols[0].dtype


@records(
    "reshape view flatten unflatten ravel squeeze unsqueeze contiguous clone positive __pos__ "
    "alias resolve_conj resolve_neg"
)
def _reshape(site: Site, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not _keeps_elements(site):
        return NotImplemented
    if _is_itself(site):
        return input
    return _viewed_or_copied(site, input, Reshaped(site.shape_of(site.like)), site.like)


@records(
    "__getitem__ select narrow permute transpose swapaxes swapdims movedim moveaxis t T mT expand "
    "broadcast_to diagonal unfold flip fliplr flipud roll rot90 repeat tile"
)
def _move(site: Site, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not _keeps_elements(site):
        return NotImplemented
    call = Call(site.func, site.call.args, site.call.kwargs)
    return _viewed_or_copied(site, input, Moved(call, site.shape_of(site.like)), site.like)


@records("unbind split split_with_sizes chunk tensor_split")
def _pieces(site: Site, input: torch.Tensor, *args: Any, dim: int = 0, **kwargs: Any) -> Any:
    if len(site.tensors) > 1:
        return NotImplemented
    likes, is_unbind = site.outcome.results, site.name == "unbind"
    axis = next(iter(args[not is_unbind :]), dim)
    shapes = [site.shape_of(like) for like in likes]
    if is_unbind:
        calls = [Call(torch.select, (FIRST, axis, k)) for k in range(len(likes))]
    else:
        lengths = [shape[axis] for shape in shapes]
        if sum(lengths) != input.shape[axis]:
            return NotImplemented
        spans = zip(accumulate([0, *lengths]), lengths, strict=False)
        calls = [Call(torch.narrow, (FIRST, axis, *span)) for span in spans]
    parts = zip(calls, shapes, likes, strict=True)
    return tuple(_viewed_or_copied(site, input, Moved(c, shape), like) for c, shape, like in parts)


@records("cat concat concatenate stack hstack vstack row_stack dstack column_stack")
def _join(site: Site, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if len(site.tensors) != len(tensors):
        return NotImplemented
    dtype, _ = site.form_of(site.like)
    nodes = [site.node(tensor, dtype) for tensor in site.tensors]
    call = Call(site.func, site.call.args, site.call.kwargs)
    return site.fresh(site.builder.move(call, *nodes, shape=site.shape_of(site.like)), site.like)


@records(" ".join(["to type cpu cuda", *CASTS]))
def _cast(site: Site, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not site.outcome.results:
        return site.outcome.returned
    if _is_itself(site):
        return input
    dtype, device = site.form_of(site.like)
    return site.fresh(on_device(site.builder, site.node(input, dtype), device), site.like)


@records("detach")
def _detach(site: Site, input: torch.Tensor) -> Any:
    return site.view(input, Detached(), site.symbols[0].strides)


def _absent(dims: Any, present: Any) -> tuple[Dim, ...]:
    return tuple(dim for dim in dict.fromkeys(dims) if dim not in set(present))


@records(name_of(bind))
def _bind(site: Site, input: torch.Tensor, axes: tuple[int, ...], dims: tuple[Dim, ...]) -> Any:
    adds = _absent(dims, site.dims)
    strides = [stride for axis, stride in enumerate(site.symbols[0].strides) if axis not in axes]
    return site.view(input, Bound(axes, dims, adds), strides, (*site.dims, *adds))


@records(name_of(order))
def _order(site: Site, input: torch.Tensor, dims: tuple[Dim, ...]) -> Any:
    if not dims:
        return input
    check_whole(site, dims)
    staying = _absent(site.dims, dims)
    if _absent(dims, site.dims):
        return site.fresh(site.builder.order(site.node(input), dims), dims=staying)
    return site.view(input, Ordered(dims), None, staying)


@records(name_of(arange))
def _arange(site: Site, dim: Dim, device: torch.device | None) -> Any:
    with no_torch_function():
        device = torch.empty(0, device=device).device
    return site.fresh(site.builder.arange(dim, device))


@records(f"{name_of(pick)} {name_of(take)}")
def _index(site: Site, input: torch.Tensor, *indices: torch.Tensor) -> Any:
    base, *given = site.symbols
    builder = site.builder
    index = [site.store.symbol(on_device(builder, x.node, base.device), x.dims) for x in given]
    step = Picked(index, _absent(site.dims, base.dims))
    if site.func is take:
        taken = site.symbol(step.apply(builder, site.node(input)))
        order = indexed_order(taken.shape, base.strides[len(given) :])
        return site.store.fresh(replace(taken, strides=dense_strides(taken.shape, order)))
    return site.view(input, step, picked_strides(base.strides, [x.ndim for x in given]))
