"""Takes out of branches and loops what is the same for many of their lanes or turns."""

from __future__ import annotations

from math import prod

from lanewise.core.dim import Dim
from lanewise.graph.build import type_of
from lanewise.graph.ir import REDUCTIONS, Node, Region
from lanewise.graph.pointwise import POINTWISE
from lanewise.graph.rewrite.effects import may_raise
from lanewise.graph.rewrite.record import Applied
from lanewise.graph.walking import test_of, with_inputs

_SAFE_IN_ANY_LANE = frozenset({*POINTWISE, *REDUCTIONS, "arange", "bind", "move", "cast", "detach"})
# A larger invariant of each lane would cost more to carry through a loop than to compute again.
_LARGEST_CARRIED = 64

# For each region that is being rebuilt: its nodes so far, the op that owns it, and the dims along
# which its lanes diverge.
_Open = list[tuple[list[Node], str, frozenset[Dim]]]


def hoist(region: Region, applied: list[Applied]) -> Region:
    new: dict[Node, Node] = {}
    depths: dict[Node, int] = {}

    def visit(region: Region, around: _Open, owner: Node | None) -> Region:
        nodes: list[Node] = []
        lanes = around[-1][2] | frozenset(type_of(test_of(owner)).dims) if owner else frozenset()
        around = [*around, (nodes, owner.op if owner else "", lanes)]
        depths.update(dict.fromkeys(region.params, len(around) - 1))
        for old in region.nodes:
            args = tuple(new.get(arg, arg) for arg in old.args)
            regions = tuple(visit(inner, around, old) for inner in old.regions)
            node = with_inputs(old, args, regions)
            depth, outermost = len(around) - 1, max((depths[arg] for arg in args), default=0)
            while depth > outermost and _gains_by_leaving(node, *around[depth][1:]):
                depth -= 1
            if depth < len(around) - 1 and node.args:
                applied.append(Applied("hoisting", node.source, exact=True))
            around[depth][0].append(node)
            new[old], depths[node] = node, depth
        return Region(region.params, tuple(nodes), tuple(new.get(n, n) for n in region.results))

    return visit(region, [], None)


def _gains_by_leaving(node: Node, owner: str, lanes: frozenset[Dim]) -> bool:
    if node.op == "constant":
        return True
    if node.op == "matmul":  # too costly to run for a branch that no lane may take
        return owner == "while" and frozenset(type_of(node).dims) <= lanes
    if node.op not in _SAFE_IN_ANY_LANE or may_raise(node):
        return False
    dims = frozenset(type_of(node).dims)
    if node.op == "bind" or not lanes <= dims:
        return True
    return owner == "while" and dims == lanes and prod(type_of(node).shape) <= _LARGEST_CARRIED
