"""Softmax attention, written from its formula, becomes ``scaled_dot_product_attention``."""

from __future__ import annotations

from dataclasses import replace
from math import inf, prod
from typing import NamedTuple

import torch

from lanewise.core.dim import Dim
from lanewise.graph.build import Builder, dims_in, type_of
from lanewise.graph.calls import FIRST, Call
from lanewise.graph.ir import Node
from lanewise.graph.rewrite.contraction import SHORTEST
from lanewise.graph.rewrite.expressions import Axes, number_in
from lanewise.graph.rewrite.rules import NodeRule, Pattern
from lanewise.ops.fused_attention import Attention
from lanewise.ops.layout import broadcast

_KEPT = Pattern(lambda mask, scores: torch.where(mask, scores, -inf))
_DROPPED = Pattern(lambda mask, scores: torch.where(mask, -inf, scores))
_BIASED = Pattern(lambda bias, scores: scores + bias)
_TIMES = Pattern(lambda scores, scale: scores * scale)
_OVER = Pattern(lambda scores, scale: scores / scale)
_SUMMED = Pattern(lambda q, k, over: (q * k).sum(over))


class _Scores(NamedTuple):
    """``product`` times ``scale``, and then masked."""

    product: Node
    scale: float = 1.0
    mask: Node | None = None
    is_inverted: bool = False


def _scaled(node: Node, scale: float = 1.0) -> _Scores | None:
    for pattern, power in ((_TIMES, 1), (_OVER, -1)):
        for scores, factor in pattern.matches(node):
            if (number := number_in(factor)) and 1e-6 < number < 1e6:
                return _scaled(scores, scale * number**power)
    return _Scores(node, scale) if node.op in ("sum", "matmul") else None


def _scores(node: Node) -> _Scores | None:
    for pattern in (_KEPT, _DROPPED, _BIASED):
        for mask, inner in pattern.matches(node):
            if (found := _scaled(inner)) and type_of(inner).shape == type_of(node).shape:
                return found._replace(mask=mask, is_inverted=pattern is _DROPPED)
    return _scaled(node)


def _attend(
    builder: Builder, scores: _Scores, q: Node, k: Node, v: Node, mask: Node | None
) -> Node:
    operands = [q, k, v]
    if mask is not None:
        operands.append(builder.pointwise("logical_not", mask) if scores.is_inverted else mask)
    batch = broadcast(type_of(x).shape[:-2] for x in operands)
    shape = (*batch, type_of(q).shape[-2], type_of(v).shape[-1])
    kind = replace(type_of(q), dims=dims_in(operands), shape=shape)
    return builder.call(Attention(scores.scale), operands, kind)


def _by_dims(builder: Builder, node: Node, logits: Node, v: Node, keys: Axes) -> Node | None:
    key, scores = keys.axes[0] if len(keys.axes) == 1 else None, _scores(logits)
    if not isinstance(key, Dim) or key.size < SHORTEST or not scores or type_of(logits).shape:
        return None
    for q, k, over in _SUMMED.matches(scores.product):
        features = [axis for axis in over.axes if isinstance(axis, Dim)]
        is_whole = all(set(features) <= set(type_of(x).dims) for x in (q, k))
        if key in set(type_of(q).dims) or type_of(q).shape != type_of(k).shape or not is_whole:
            continue
        width = prod(dim.size for dim in features) * prod(type_of(q).shape)
        mask = scores.mask and builder.reshape(builder.order(scores.mask, [key]), (1, key.size))
        q = builder.reshape(builder.order(q, features), (1, width))
        k = builder.reshape(builder.order(k, [key, *features]), (key.size, width))
        values, shape = builder.order(v, [key]), (key.size, prod(type_of(v).shape))
        if type_of(v).shape:
            values = builder.reshape(values, shape)
        else:  # a reshape would copy it, to make each lane dense
            values = builder.move(Call(torch.unsqueeze, (FIRST, 1)), values, shape=shape)
        return builder.reshape(_attend(builder, scores, q, k, values, mask), type_of(node).shape)
    return None


def _by_axes(builder: Builder, node: Node, logits: Node, v: Node) -> Node | None:
    scores, shape = _scores(logits), type_of(logits).shape
    if not scores or scores.product.op != "matmul" or not shape or shape[-1] < SHORTEST:
        return None
    q, keys = scores.product.args
    if min(len(type_of(x).shape) for x in (q, keys, v)) < 2:
        return None
    mask = scores.mask and builder.expand(
        scores.mask, (*type_of(scores.mask).shape[:-2], *shape[-2:])
    )
    *batch, width, count = type_of(keys).shape
    k = builder.move(Call(torch.transpose, (FIRST, -2, -1)), keys, shape=(*batch, count, width))
    return _attend(builder, scores, q, k, v, mask)


_NAME = "softmax attention to scaled_dot_product_attention"
ATTENTION = (
    NodeRule(lambda logits, v, key: (logits.softmax(key) * v).sum(key), _by_dims, name=_NAME),
    NodeRule(lambda logits, v: logits.softmax(-1) @ v, _by_axes, name=_NAME),
)
