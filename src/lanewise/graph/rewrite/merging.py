"""Makes one ``switch`` of two on the same index, so that lanes are sorted and joined once."""

from __future__ import annotations

from lanewise.graph.build import Builder, type_of
from lanewise.graph.ir import Node, Region, is_ragged
from lanewise.graph.rewrite.effects import draws
from lanewise.graph.rewrite.record import Applied
from lanewise.graph.walking import copied, inputs_of, kept, rebuild, with_inputs

# The nodes between the two are copied into every branch.
_MOST_COPIED = 32


def merge_switches(region: Region, applied: list[Applied]) -> Region:
    new: dict[Node, Node] = {}

    def visit(region: Region) -> Region:
        nodes: list[Node] = []
        for old in region.nodes:
            if old.op == "result" and (old.args[0], old.params["position"]) in merged:
                new[old] = merged[old.args[0], old.params["position"]]
                continue
            args = tuple(map(current, old.args))
            regions = tuple(map(visit, old.regions))
            node = with_inputs(old, args, regions)
            new[old] = node
            if node.op != "switch" or not (between := _between(nodes, node)):
                nodes.append(node)
                continue
            applied.append(Applied("branches on one index merged", node.source, exact=True))
            values = [x for x in between if x.type]
            made = _merged(between, values, node)
            nodes = [x for x in nodes if x not in between] + made
            new.update(zip(values, made[1:], strict=False))
            merged.update(((old, k), x) for k, x in enumerate(made[1 + len(values) :]))
        return Region(region.params, tuple(nodes), tuple(map(current, region.results)))

    def current(node: Node) -> Node:
        while new.get(node, node) is not node:
            node = new[node]
        return node

    merged: dict[tuple[Node, int], Node] = {}
    return visit(region)


def _between(nodes: list[Node], second: Node) -> dict[Node, None]:
    """The last switch on the same index and all that depends on it; nothing if they cannot move."""
    (index,) = second.args
    same = (k for k in reversed(range(len(nodes))) if nodes[k].args == second.args)
    start = next((k for k in same if nodes[k].op == "switch"), None)
    if start is None or len(nodes[start].regions) != len(second.regions):
        return {}
    between, lanes = {nodes[start]: None}, set(type_of(index).dims)
    for node in nodes[start + 1 :]:
        if any(source in between for source in inputs_of(node)):
            across = node.params.get("dims", node.params.get("over", ()))
            is_own = node.op == "result" and node.args[0] is nodes[start]
            is_plain = node.type and node.op != "result" and not draws(node)
            if is_ragged(node.type) or not (is_own or is_plain) or not lanes.isdisjoint(across):
                return {}
            between[node] = None
    is_linked = any(source in between for source in inputs_of(second))
    count = sum(node.op != "result" for node in between)
    return between if is_linked and count <= _MOST_COPIED else {}


def _merged(between: dict[Node, None], values: list[Node], second: Node) -> list[Node]:
    """The new switch, and its results: the values, and then those of the second switch."""
    first, *rest = between
    regions = []
    for before, after in zip(first.regions, second.regions, strict=True):
        builder = Builder(first.source)
        new = {
            node: builder.widened_in_place(
                before.results[node.params["position"]], type_of(node).dims
            )
            for node in rest
            if node.op == "result"
        }
        own = tuple(node for node in rest if node.op != "result")
        middle = rebuild(Region((), own, tuple(values)), copied, new)
        after = rebuild(after, kept, new)
        nodes = (*before.nodes, *builder.nodes, *middle.nodes, *after.nodes)
        regions.append(Region((), nodes, (*middle.results, *after.results)))
    builder = Builder(second.source)
    builder.switch(second.args[0], regions)
    return builder.nodes
