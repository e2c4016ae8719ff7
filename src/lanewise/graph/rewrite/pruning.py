"""Dead code: drops what no result needs, unless it may raise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lanewise.graph.ir import Node, Region
from lanewise.graph.rewrite.effects import may_raise
from lanewise.graph.rewrite.record import Applied


def prune(region: Region, applied: list[Applied]) -> Region:
    """Branches lose the results, and loops the state, that nothing reads."""
    needed, slots = _needed(region)
    new: dict[Node, Node] = {}

    def current(nodes: Sequence[Node], kept: Sequence[int] | None = None) -> tuple[Node, ...]:
        return tuple(new.get(n, n) for n in (nodes if kept is None else [nodes[k] for k in kept]))

    def sweep(region: Region, params: list[int] | None, results: list[int] | None) -> Region:
        nodes = []
        for old in region.nodes:
            if old in needed:
                new[old] = swept(old)
                nodes.append(new[old])
            elif old.args and old.op != "result":
                applied.append(Applied("dead code", old.source, exact=True))
        return Region(
            current(region.params, params), tuple(nodes), current(region.results, results)
        )

    def swept(node: Node) -> Node:
        if node.op == "result" and node.args[0] in slots:
            position = sorted(slots[node.args[0]]).index(node.params["position"])
            return replace(node, args=current(node.args), params={"position": position})
        if node not in slots:
            return replace(node, args=current(node.args))
        kept = sorted(slots[node])
        if node.op == "switch":
            regions = tuple(sweep(branch, None, kept) for branch in node.regions)
            return replace(node, args=current(node.args), regions=regions)
        regions = sweep(node.regions[0], kept, None), sweep(node.regions[1], kept, kept)
        return replace(node, args=current(node.args, kept), regions=regions)

    return sweep(region, None, None)


def _needed(region: Region) -> tuple[set[Node], dict[Node, set[int]]]:
    """The nodes that must run, and for each branch and loop the positions that matter."""
    slots: dict[Node, set[int]] = {node: set() for node in region.walk() if node.regions}
    owners = {
        param: (node, position)
        for node in slots
        for part in node.regions
        for position, param in enumerate(part.params)
    }
    needed: set[Node] = set()
    pending = [*region.results, *filter(may_raise, region.nodes)]
    while pending:
        if (node := pending.pop()) in needed:
            continue
        needed.add(node)
        if node.regions:
            pending += node.args if node.op == "switch" else node.regions[0].results
            pending += (x for part in node.regions for x in part.nodes if may_raise(x))
            continue
        pending += node.args
        is_result = node.op == "result" and node.args[0] in slots
        if place := (node.args[0], node.params["position"]) if is_result else owners.get(node):
            owner, position = place
            slots[owner].add(position)
            if owner.op == "while":
                pending += owner.args[position], owner.regions[1].results[position]
            else:
                pending += (branch.results[position] for branch in owner.regions)
    return needed, slots
