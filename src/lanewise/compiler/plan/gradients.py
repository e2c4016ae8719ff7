"""Which nodes gradients pass through."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from lanewise.compiler.plan.nodes import CONTROL
from lanewise.graph.ir import Node, Region


def active_nodes(region: Region, inputs: Iterable[Node], outputs: Iterable[Node]) -> set[Node]:
    """Those on a differentiable path from one of the inputs to one of the outputs."""
    inputs = list(inputs)
    if not inputs:
        return set()
    users: dict[Node, list[Node]] = defaultdict(list)
    sources: dict[Node, list[Node]] = defaultdict(list)
    for source, user in _edges(region):
        if _carries_gradient(user):
            users[source].append(user)
            sources[user].append(source)
    return _reached(inputs, users) & _reached(outputs, sources)


def _edges(region: Region) -> Iterator[tuple[Node, Node]]:
    for node in region.walk():
        if node.op == "while":
            body = node.regions[1]
            yield from zip(node.args, body.params, strict=True)
            yield from zip(body.results, body.params, strict=True)
        elif node.op == "result" and node.args[0].op in CONTROL:
            owner, position = node.args[0], node.params["position"]
            if owner.op == "while":
                yield owner.regions[1].params[position], node
            else:
                yield from ((branch.results[position], node) for branch in owner.regions)
        else:
            yield from ((arg, node) for arg in node.args)


def _carries_gradient(node: Node) -> bool:
    kind = node.type.dtype if node.type else None
    return node.op != "detach" and (kind is None or kind.is_floating_point or kind.is_complex)


def _reached(start: Iterable[Node], following: Mapping[Node, list[Node]]) -> set[Node]:
    pending = list(start)
    reached = set(pending)
    for node in pending:
        for other in following[node]:
            if other not in reached:
                reached.add(other)
                pending.append(other)
    return reached
