"""Common subexpressions: computes once what a graph computes twice."""

from collections import ChainMap
from collections.abc import Hashable, MutableMapping
from dataclasses import replace
from typing import Any

from lanewise.core.dim import Dim
from lanewise.graph.ir import Node, Region
from lanewise.graph.rewrite.effects import draws
from lanewise.graph.rewrite.record import Applied


def _frozen(value: Any) -> Any:
    """Equal only for values that no op could tell apart, unlike 0.0 and -0.0, or 1 and True."""
    if isinstance(value, tuple | list):
        return tuple(map(_frozen, value))
    if isinstance(value, Dim):
        return Dim, id(value)
    if isinstance(value, float | complex):
        return repr(value)
    return type(value), value if isinstance(value, Hashable) else id(value)


def _key(node: Node) -> Hashable:
    kind = node.type and (
        _frozen(node.type.dims),
        node.type.shape,
        node.type.dtype,
        node.type.device,
    )
    return node.op, node.args, kind, *((name, _frozen(v)) for name, v in node.params.items())


def share(region: Region, applied: list[Applied]) -> Region:
    new: dict[Node, Node] = {}

    def visit(region: Region, known: MutableMapping[Hashable, Node]) -> Region:
        nodes = []
        for old in region.nodes:
            args = tuple(new.get(arg, arg) for arg in old.args)
            regions = tuple(visit(inner, ChainMap({}, known)) for inner in old.regions)
            node = replace(old, args=args, regions=regions) if regions or args != old.args else old
            is_unique = regions or node.op == "fail" or draws(node)
            new[old] = node if is_unique else known.setdefault(_key(node), node)
            if new[old] is node:
                nodes.append(node)
            elif node.args:
                applied.append(Applied("common subexpression", node.source, exact=True))
        return Region(region.params, tuple(nodes), tuple(new.get(n, n) for n in region.results))

    return visit(region, {})
