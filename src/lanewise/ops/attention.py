"""Scaled dot-product attention."""

from typing import Any

import torch
import torch.nn.functional as F

from lanewise.core.batched import Batched, as_batched, dims_of
from lanewise.core.registry import lowering, rule
from lanewise.ops.layout import Value, unfolded


@lowering("scaled_dot_product_attention")
def _attention_with_dropout(
    func: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not dropout_p:
        return NotImplemented
    # Attending to the identity gives the weights, with every rule for masks as torch has it.
    count = key.shape[-2]
    identity = torch.eye(count, dtype=value.dtype, device=value.device)
    weights = func(
        query, key, identity.expand(*value.shape[:-1], count), attn_mask, 0.0, *args, **kwargs
    )
    if kwargs.get("enable_gqa"):
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    return F.dropout(weights, dropout_p) @ value


@rule("scaled_dot_product_attention", fresh=True)
def _attention(
    func: Any,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    operands = [as_batched(x) for x in (query, key, value, attn_mask) if x is not None]
    dims, rank = dims_of(operands), max(x.ndim for x in operands)
    if min(x.ndim for x in operands[:3]) < 2:
        return NotImplemented
    if rank == 4 and all(x.ndim == 4 and x.shape[0] == query.shape[0] for x in operands[:3]):
        own = query.shape[:1]
        whole = [x.leading(dims).aligned(dims, 4) for x in operands]
        items = [x.expand(*x.shape[:-4], *own, *x.shape[-3:]).flatten(0, -4) for x in whole]
        return unfolded(func(*items, *[None][len(items) - 3 :], *args, **kwargs), dims, own)
    items = [x.aligned(dims, rank) for x in operands]
    items[0] = operands[0].leading(dims).aligned(dims, rank)
    # On four axes torch takes a kernel with no second derivative, which one lane would not.
    padded = [x.unsqueeze(0) if x.ndim == 4 else x for x in items]
    data = func(*padded, *[None][len(items) - 3 :], *args, **kwargs)
    return Batched(data[0] if items[0].ndim == 4 else data, dims)
