"""Small questions about graph nodes, and the one way to rebuild a region."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

import torch

from lanewise.core.dim import Dim
from lanewise.graph.build import Axis, type_of
from lanewise.graph.ir import REDUCTIONS, Node, Region

# The most elements that a lane keeps in registers for one value.
REGISTERS = 64

CONTROL = frozenset({"switch", "while"})
REDUCING = REDUCTIONS | {"norm"}


def shape_of(node: Node) -> tuple[int, ...]:
    return type_of(node).shape


def dims_of(node: Node) -> tuple[Dim, ...]:
    return node.type.dims if node.type else ()


def dtype_of(node: Node) -> torch.dtype:
    return type_of(node).dtype


def is_small(node: Node) -> bool:
    return node.type is None or prod(node.type.shape) <= REGISTERS


def axis_size(node: Node, axis: Axis) -> int:
    return shape_of(node)[axis] if isinstance(axis, int) else axis.size


def reduced_size(node: Node) -> int:
    return prod(axis_size(node.args[0], axis) for axis in node.params["over"])


def kept_axes(node: Node) -> list[int]:
    """The positional axes of its operand that a reduction or a ``bind`` leaves."""
    gone = set(node.params["axes" if node.op == "bind" else "over"])
    return [axis for axis in range(len(shape_of(node.args[0]))) if axis not in gone]


def test_of(node: Node) -> Node:
    """What decides the path of each lane through a ``switch`` or ``while``."""
    return node.args[0] if node.op == "switch" else node.regions[0].results[0]


def rebuild(
    region: Region, rule: Callable[[Node, list[Node]], Node], new: dict[Node, Node]
) -> Region:
    """Replace each node by ``rule(node, nodes)``, which appends whatever it makes to ``nodes``.

    The rule sees nodes whose operands are already replaced. ``new`` gains every replacement.
    """
    nodes: list[Node] = []
    for node in region.nodes:
        args = tuple(new.get(arg, arg) for arg in node.args)
        regions = tuple(rebuild(inner, rule, new) for inner in node.regions)
        changed = args != node.args or regions
        new[node] = rule(replace(node, args=args, regions=regions) if changed else node, nodes)
    params, results = ([new.get(n, n) for n in part] for part in (region.params, region.results))
    return Region(tuple(params), tuple(nodes), tuple(results))
