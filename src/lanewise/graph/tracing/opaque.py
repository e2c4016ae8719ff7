"""Records a call that has no rule as a ``call`` node, which torch will run."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch

from lanewise.core.errors import Untraceable
from lanewise.core.registry import Op
from lanewise.core.torch_private import no_torch_function
from lanewise.core.trees import arguments_in, map_arguments
from lanewise.graph.build import dims_in, union
from lanewise.graph.ir import Type
from lanewise.graph.tracing.making import drawing_dims, without_draws
from lanewise.graph.tracing.site import Site, on_device
from lanewise.ops.promotion import is_inexact

_RAGGED = frozenset(
    "nonzero argwhere masked_select bincount unique_consecutive unique_dim _unique _unique2".split()
)
_METADATA = frozenset("is_conj is_neg is_inference is_pinned is_shared".split())


def record_opaque(site: Site, op: Op) -> Any:
    if site.name in _RAGGED:
        raise Untraceable(
            f"the shape that {site.name} or a mask gives depends on data; use torch.where"
        )
    if site.name.startswith("as_strided"):
        raise Untraceable(f"{site.name} reads memory, which a graph does not have; use unfold")
    with without_draws(site) if op.random else nullcontext():
        outcome = site.outcome
    others = [x for x in arguments_in(outcome.returned) if not isinstance(x, torch.Tensor | None)]
    if site.tensors and (others or not outcome.results) and site.name not in _METADATA:
        raise Untraceable(f"a graph cannot hold {site.name}, whose result is not a tensor")
    if not outcome.results:
        return outcome.returned
    nodes = [site.node(tensor) for tensor in site.tensors]
    dims = union([drawing_dims(site) if op.random else (), dims_in(nodes)])
    with no_torch_function():
        if outcome.has_written:
            raise Untraceable(f"a graph cannot hold {site.name}, which writes to an argument")
        if any(x.layout is not torch.strided or x.is_nested for x in outcome.results):
            raise Untraceable(f"a graph cannot hold {site.name}, whose result is not dense")
        kinds = [Type(dims, tuple(x.shape), x.dtype, x.device) for x in outcome.results]
    marks = {"random": True} if op.random else {}
    if outcome.returned is outcome.results[0]:
        made = [site.builder.call(site.call, nodes, kinds[0], **marks)]
    else:
        made = site.builder.call_for_several(site.call, nodes, kinds, **marks)
    remaining = iter(made)

    def traced(like: Any) -> Any:
        if not isinstance(like, torch.Tensor):
            return like
        node, base = next(remaining), outcome.base_of(like)
        if base is not None and like is outcome.operands[base]:
            return site.tensors[base]
        tensor = site.fresh(node, like)
        if base is not None:
            site.store.entangle(tensor._cell, site.tensors[base]._cell)
        return tensor

    return map_arguments(traced, outcome.returned)


def record_write(site: Site) -> Any:
    """An in-place call, as its out-of-place twin and a write."""
    if not site.args or not isinstance(target := site.args[0], torch.Tensor):
        raise Untraceable(f"a graph cannot hold {site.name} with its target given like this")
    store, old = site.store, site.store.read(target)
    if site.shape_of(site.outcome.operands[0]) != old.shape:
        raise Untraceable(f"a graph cannot hold {site.name}, which changes a shape in place")
    twin = f"__{site.name[3:]}" if site.name.startswith("__i") else site.name.removesuffix("_")
    if site.name == "copy_":
        value = site.args[1] if site.args[1:] else site.kwargs["other"]
        value = value if torch.is_tensor(value) else target.new_full((), value)
    elif site.name == "zero_":
        value = target.new_zeros(())
    elif function := getattr(torch.Tensor, twin, None) or getattr(torch.nn.functional, twin, None):
        value = function(*site.args, **site.kwargs)
    else:
        raise Untraceable(f"a graph cannot hold {site.name}; use its out-of-place form")
    node = on_device(site.builder, site.node(value, old.dtype), old.device)
    new = store.read(value)
    tracks = torch.is_grad_enabled() and new.requires_grad and is_inexact(old.dtype)
    store.write(target, store.symbol(site.builder.expand(node, tuple(old.shape)), new.dims, tracks))
    return target
