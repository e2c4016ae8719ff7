"""Constant folding, and identities that hold for every value, NaN and -0.0 too."""

from __future__ import annotations

from math import prod
from typing import Any

from lanewise.core.scope import outside_any_scope
from lanewise.graph.build import type_of
from lanewise.graph.evaluate import Evaluator
from lanewise.graph.ir import REDUCTIONS, Node, Region
from lanewise.graph.pointwise import POINTWISE
from lanewise.graph.rewrite.effects import may_raise
from lanewise.graph.rewrite.record import Applied
from lanewise.graph.rewrite.rules import Rule
from lanewise.graph.walking import rebuild

_LARGEST_FOLDED = 64
_FOLDED = frozenset({*POINTWISE, *REDUCTIONS, "cast", "move", "detach", "matmul"})


def _identity(name: str, pattern: Any) -> Rule:
    return Rule(pattern, lambda x: x, lambda x: not x.dtype.is_complex, exact=True, name=name)


IDENTITIES = (
    _identity("x * 1", lambda x: x * 1),
    _identity("x / 1", lambda x: x / 1),
    _identity("x - 0", lambda x: x - 0),
    _identity("-(-x)", lambda x: -(-x)),  # noqa: B002
    _identity("~(~x)", lambda x: ~(~x)),
)


def nested(value: Any) -> Any:
    return tuple(map(nested, value)) if isinstance(value, list) else value


def fold_constants(region: Region, applied: list[Applied]) -> Region:
    def rule(node: Node, nodes: list[Node]) -> Node:
        if (same := _round_trip(node)) is not None:
            return same
        if _is_foldable(node):
            evaluator = Evaluator()
            with outside_any_scope():
                value = evaluator.apply(node, [evaluator.apply(x, []) for x in node.args]).tolist()
            applied.append(Applied("constant folding", node.source, exact=True))
            node = Node("constant", (), node.type, {"value": nested(value)}, source=node.source)
        nodes.append(node)
        return node

    return rebuild(region, rule, {})


def _is_foldable(node: Node) -> bool:
    if node.op not in _FOLDED or may_raise(node) or any(x.op != "constant" for x in node.args):
        return False
    is_small = all(0 < prod(type_of(x).shape) <= _LARGEST_FOLDED for x in (node, *node.args))
    return is_small and not (node.op == "pow" and not type_of(node).dtype.is_floating_point)


def _round_trip(node: Node) -> Node | None:
    """The operand of an ``order`` that this ``bind`` undoes."""
    if node.op != "bind" or (ordered := node.args[0]).op != "order":
        return None
    dims, x = node.params["dims"], ordered.args[0]
    is_undone = node.params["axes"] == tuple(range(len(dims))) and dims == ordered.params["dims"]
    return x if is_undone and set(dims) <= set(type_of(x).dims) else None
