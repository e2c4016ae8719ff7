"""A sum of products becomes matmuls, in the order that costs least."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import prod

import torch

from lanewise.core.primitives import along
from lanewise.core.reading import tensor_of, value_of
from lanewise.core.scope import current_scope
from lanewise.core.torch_private import no_torch_function
from lanewise.graph.build import Axis, Builder, type_of
from lanewise.graph.ir import Node
from lanewise.graph.rewrite.expressions import Axes, number_in
from lanewise.graph.rewrite.rules import NodeRule
from lanewise.ops.products import MAX_FACTORS, Product

# A shorter sum is better fused with what is around it, where it needs no table of results.
SHORTEST = 16


class Contraction:
    """The sum of the product of its operands, whose shapes broadcast to ``shape``."""

    __name__ = "matmul"

    def __init__(self, over: Sequence[Axis], shape: Sequence[int]) -> None:
        self._over, self._shape = over, torch.Size(shape)

    def __call__(self, *factors: torch.Tensor) -> torch.Tensor:
        if current_scope().interpreter.recording:
            return along("sum", reduce(torch.mul, factors), self._over)
        values = list(map(value_of, factors))
        with no_torch_function():
            return tensor_of(Product(values, 1, self._shape).summed(self._over))


def size_of(node: Node) -> int:
    kind = type_of(node)
    return prod(dim.size for dim in kind.dims) * prod(kind.shape)


def _factors(node: Node, largest: int) -> list[Node]:
    """A product that is no larger than its factors is left whole."""
    if node.op == "mul" and size_of(node) > largest:
        return [factor for arg in node.args for factor in _factors(arg, largest)]
    return [node]


def _leaves(node: Node, room: int = MAX_FACTORS) -> list[Node]:
    leaves = [node]
    while len(leaves) < room and (products := [x for x in leaves if x.op == "mul"]):
        leaves.remove(products[0])
        leaves += products[0].args
    return leaves


def _as_matmuls(builder: Builder, node: Node, a: Node, b: Node, over: Axes) -> Node | None:
    (product,), kind = node.args, type_of(node)
    leaves = _leaves(product)
    largest = max(map(size_of, leaves))
    if not kind.dtype.is_floating_point or size_of(product) <= largest:
        return None
    if size_of(product) < SHORTEST * size_of(node) or any(x.op == "mul" for x in leaves):
        return None
    factors = _factors(product, largest)
    total = builder.call(
        Contraction(over.axes, type_of(product).shape), factors, kind, over=over.axes
    )
    return _averaged(builder, total, node)


def _averaged(builder: Builder, total: Node, node: Node) -> Node:
    if node.op == "sum":
        return total
    return builder.pointwise("div", total, float(size_of(node.args[0]) // size_of(node)))


def _scaled_after(
    builder: Builder, node: Node, a: Node, b: Node, c: Node, over: Axes
) -> Node | None:
    number = number_in(c)
    if number is None or not 1e-6 < abs(number) < 1e6:  # any other might move a NaN
        return None
    unscaled = Builder().reduce("sum", node.args[0].args[0], over.axes)
    total = _as_matmuls(builder, unscaled, a, b, over)
    return total and builder.pointwise("div", total, c)


_NAME = "multiply and sum to matmul"
CONTRACTIONS = (
    NodeRule(lambda a, b, over: (a * b).sum(over), _as_matmuls, name=_NAME),
    NodeRule(lambda a, b, over: (a * b).mean(over), _as_matmuls, name=_NAME),
    NodeRule(lambda a, b, c, over: (a * b / c).sum(over), _scaled_after, name=_NAME),
)
