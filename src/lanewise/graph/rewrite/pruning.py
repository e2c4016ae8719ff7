"""Dead code: drops what no result needs, unless it may raise."""

from dataclasses import replace

from lanewise.graph.ir import Node, Region
from lanewise.graph.rewrite.effects import may_raise
from lanewise.graph.rewrite.record import Applied


def prune(region: Region, applied: list[Applied]) -> Region:
    needed: set[Node] = set()
    new: dict[Node, Node] = {}

    def mark(region: Region) -> None:
        needed.update(region.results)
        for node in reversed(region.nodes):
            if node in needed or may_raise(node):
                needed.add(node)
                needed.update(node.args)
                for inner in node.regions:
                    mark(inner)

    def sweep(region: Region) -> Region:
        nodes = []
        for old in region.nodes:
            if old in needed:
                args = tuple(new.get(arg, arg) for arg in old.args)
                new[old] = replace(old, args=args, regions=tuple(map(sweep, old.regions)))
                nodes.append(new[old])
            elif old.args:
                applied.append(Applied("dead code", old.source, exact=True))
        return Region(region.params, tuple(nodes), tuple(new.get(n, n) for n in region.results))

    mark(region)
    return sweep(region)
