"""What a node may do besides giving a value, which limits how it may be dropped or moved."""

from lanewise.graph.ir import Node
from lanewise.graph.pointwise import DIVISIONS


def draws(node: Node) -> bool:
    """Whether two runs of the node on the same operands may differ."""
    if node.regions:
        return any(draws(inner) for region in node.regions for inner in region.nodes)
    return node.op == "random" or bool(node.params.get("random"))


def may_raise(node: Node) -> bool:
    """Whether some values of its operands would make the node raise, or never finish."""
    if node.op == "switch":
        return any(may_raise(inner) for region in node.regions for inner in region.nodes)
    if node.op in DIVISIONS:
        divisor = node.args[1]
        assert divisor.type is not None
        if divisor.type.dtype.is_floating_point:
            return False
        value = divisor.params["value"] if divisor.op == "constant" else 0
        return isinstance(value, tuple) or value == 0
    return node.op in ("fail", "take", "put", "call", "while")
