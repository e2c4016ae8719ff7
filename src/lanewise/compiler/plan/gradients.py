"""Which nodes gradients pass through."""

from collections.abc import Iterable, Iterator

from lanewise.compiler.plan.nodes import CONTROL
from lanewise.compiler.reachability import between
from lanewise.graph.ir import Node, Region
from lanewise.ops.promotion import is_inexact


def active_nodes(region: Region, inputs: Iterable[Node], outputs: Iterable[Node]) -> set[Node]:
    """Those on a differentiable path from one of the inputs to one of the outputs."""
    inputs = list(inputs)
    if not inputs:
        return set()
    return between(inputs, outputs, (edge for edge in _edges(region) if _carries_gradient(edge[1])))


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
    return node.op != "detach" and (node.type is None or is_inexact(node.type.dtype))
