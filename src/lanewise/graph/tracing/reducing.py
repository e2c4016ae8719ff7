"""Records reductions, softmax and matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lanewise.core.dim import Dim
from lanewise.core.errors import Untraceable
from lanewise.core.primitives import along
from lanewise.core.registry import name_of
from lanewise.graph.build import Axis
from lanewise.graph.calls import FIRST, Call
from lanewise.graph.ir import Node
from lanewise.graph.tracing.probing import probe
from lanewise.graph.tracing.site import Site, records


def axes_of(input: torch.Tensor, dim: Any) -> list[int]:
    """The non-negative axes that a valid ``dim`` argument names."""
    listed = dim if isinstance(dim, Sequence) else [] if dim is None else [dim]
    return sorted(axis % input.ndim for axis in listed or range(input.ndim)) if input.ndim else []


def _is_plain(site: Site) -> bool:
    return len(site.tensors) == 1 and not site.symbols[0].dtype.is_complex


def _reduced(site: Site, op: str, input: torch.Tensor, over: Sequence[Axis], like: Any) -> Node:
    dtype, _ = site.form_of(like)
    x = site.node(input, None if op.startswith("arg") else torch.bool if op in _LOGICAL else dtype)
    x = site.builder.widened(x, [axis for axis in over if isinstance(axis, Dim)])
    node = site.builder.softmax(x, over) if op == "softmax" else site.builder.reduce(op, x, over)
    return site.builder.cast(node, dtype)


_LOGICAL = ("any", "all")


@records("sum mean prod amax amin argmax argmin logsumexp special_logsumexp any all")
def _reduce(
    site: Site,
    input: torch.Tensor,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    axis: Any = None,
    op: str | None = None,
) -> Any:
    op, dim = op or site.name.removeprefix("special_"), dim if axis is None else axis
    if not _is_plain(site) or not input.numel() or (op in _LOGICAL and dim in ((), [])):
        return NotImplemented
    like = site.like
    node = _reduced(site, op, input, axes_of(input, dim), like)
    return site.fresh(site.builder.reshape(node, site.shape_of(like)))


@records("linalg_vector_norm")
def _norm(
    site: Site,
    x: torch.Tensor,
    ord: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    out: None = None,
) -> Any:
    if not _is_plain(site) or not x.numel() or not site.outcome:
        return NotImplemented
    if ord == 2:
        return _reduce(site, x, dim, keepdim, op="norm")
    sizes = x.to(dtype or x.dtype).abs()
    reduce: Any = {1: torch.sum, float("inf"): torch.amax, -float("inf"): torch.amin}.get(ord)
    return reduce(sizes, axes_of(x, dim), keepdim) if reduce else NotImplemented


@records("max min")
def _extreme(site: Site, input: torch.Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _reduce(site, input, op=f"a{site.name}")
    if not _is_plain(site) or input.ndim != 1 or input.dtype == torch.bool:
        return NotImplemented
    kind = type(site.outcome.returned)
    position = getattr(input, f"arg{site.name}")(0, keepdim)
    return kind([input[position].clone(), position])


@records("softmax special_softmax")
def _softmax(site: Site, input: torch.Tensor, dim: int, dtype: Any = None) -> Any:
    if not _is_plain(site) or not input.numel():
        return NotImplemented
    like = site.like
    return site.fresh(_reduced(site, "softmax", input, axes_of(input, dim), like))


@records(name_of(along))
def _along(site: Site, op: str, input: torch.Tensor, over: tuple[Axis, ...]) -> Any:
    check_whole(site, over)
    like = probe(Call(getattr(torch, op), (FIRST, 0)), site.symbols, tiny=True).results[0]
    if op not in ("sum", "mean", "prod", "softmax", *_LOGICAL):
        if not all(a.size if isinstance(a, Dim) else input.shape[a] for a in over):
            raise Untraceable(f"{op} has no value over an empty axis")
    kept = [dim for dim in site.dims if op == "softmax" or dim not in set(over)]
    return site.fresh(_reduced(site, op, input, over, like), dims=kept)


def check_whole(site: Site, over: Sequence[Axis]) -> None:
    if parted := [axis for axis in over if axis in set(site.store.block.dims)]:
        raise Untraceable(
            f"dim {parted[0]} cannot be ordered or reduced in a branch or loop that only some of "
            "its lanes entered; do that before or after"
        )


@records("matmul __matmul__ linalg_matmul mm mv bmm dot")
def _matmul(site: Site, input: torch.Tensor, other: torch.Tensor) -> Any:
    dtype, _ = site.form_of(site.like)
    return site.fresh(site.builder.matmul(site.node(input, dtype), site.node(other, dtype)))
