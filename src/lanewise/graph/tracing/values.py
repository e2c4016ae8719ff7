"""The values that a trace can work out without its inputs."""

from __future__ import annotations

import torch

from lanewise.core.errors import Untraceable
from lanewise.graph.build import type_of
from lanewise.graph.evaluate import Evaluator
from lanewise.graph.ir import Node, Region
from lanewise.graph.pointwise import POINTWISE
from lanewise.graph.rewrite.effects import draws
from lanewise.graph.tracing.store import Store
from lanewise.graph.walking import ancestry


def known(store: Store, tensor: torch.Tensor) -> torch.Tensor:
    node = store.read(tensor).node
    nodes = ancestry([node])
    if type_of(node).dims or any(x.op in ("param", "while") or draws(x) for x in nodes):
        raise Untraceable(
            "Python needs the value of a tensor, which a graph does not have; keep it in a "
            "tensor, or branch with lw.cond, or put @lw.structured on the function that asks"
        )
    with store.outside():
        try:
            return Evaluator().region(Region((), tuple(nodes), (node,)), [], {})[0]
        except Exception as error:
            raise Untraceable(f"a constant raises {type(error).__name__}: {error}") from error


def guessed(store: Store, size: torch.Tensor) -> int:
    """An integer formula's value if all that it depends on is zero."""
    values: dict[Node, torch.Tensor] = {}

    def value(node: Node, depth: int) -> torch.Tensor:
        if node not in values:
            kind = type_of(node)
            is_formula = node.op in POINTWISE or node.op in ("constant", "cast")
            if is_formula and not kind.shape and depth < _DEEPEST:
                values[node] = Evaluator().apply(node, [value(x, depth + 1) for x in node.args])
            else:
                values[node] = torch.zeros((), dtype=kind.dtype, device=kind.device)
        return values[node]

    node = store.read(size).node
    with store.outside():
        try:
            return int(value(node, 0))
        except Exception:
            raise Untraceable("the length of a slice depends on data; use a mask") from None


_DEEPEST = 24
