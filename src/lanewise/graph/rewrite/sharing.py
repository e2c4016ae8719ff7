"""Common subexpressions: computes once what a graph computes twice."""

from collections import ChainMap
from collections.abc import Hashable, MutableMapping

from lanewise.graph.calls import frozen
from lanewise.graph.ir import Node, Region
from lanewise.graph.rewrite.effects import draws
from lanewise.graph.rewrite.record import Applied
from lanewise.graph.walking import with_inputs


def _key(node: Node) -> Hashable:
    return node.op, node.args, frozen(node.type), frozen(node.params)


def share(region: Region, applied: list[Applied]) -> Region:
    new: dict[Node, Node] = {}

    def visit(region: Region, known: MutableMapping[Hashable, Node]) -> Region:
        nodes = []
        for old in region.nodes:
            args = tuple(new.get(arg, arg) for arg in old.args)
            regions = tuple(visit(inner, ChainMap({}, known)) for inner in old.regions)
            node = with_inputs(old, args, regions)
            is_unique = regions or node.op == "fail" or draws(node)
            new[old] = node if is_unique else known.setdefault(_key(node), node)
            if new[old] is node:
                nodes.append(node)
            elif node.args:
                applied.append(Applied("common subexpression", node.source, exact=True))
        return Region(region.params, tuple(nodes), tuple(new.get(n, n) for n in region.results))

    return visit(region, {})
