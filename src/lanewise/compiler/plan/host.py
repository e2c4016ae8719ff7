"""Steps that are one torch call each."""

from lanewise.compiler.plan.cut import Cut
from lanewise.compiler.plan.steps import Live, Step, Values, actual, fetch
from lanewise.core.batched import same_dims
from lanewise.graph.build import dims_of
from lanewise.graph.evaluate import run_node
from lanewise.graph.ir import Node
from lanewise.ops.matmul import matmul


def host_step(cut: Cut, node: Node) -> Step:
    if node.op == "matmul":
        return _Product(cut, node)
    return (Rename if _only_renames(cut, node) else _Call)(cut, node)


class _Call(Step):
    def __init__(self, cut: Cut, node: Node) -> None:
        self.nodes, self.reads = [node], tuple(dict.fromkeys(node.args))
        self.kind, self.reason = cut.obstacles.get(node, ("view", ""))
        self._node = node
        self._operands = [(arg, cut.layout(arg)) for arg in node.args]
        self._results = cut.survey.results(node)

    def __call__(self, values: Values, live: Live) -> None:
        node = self._node
        found = run_node(node, [fetch(values, *x, live) for x in self._operands], live)
        if node.type:
            values[node] = found.expanded(actual(node.type.dims, live))
        for result in self._results:
            values[result] = found[result.params["position"]].expanded(
                actual(dims_of(result), live)
            )


class _Product(_Call):
    """Goes straight to the rule, since a compacted loop may take thousands of small ones."""

    def __call__(self, values: Values, live: Live) -> None:
        left, right = [fetch(values, *x, live) for x in self._operands]
        values[self._node] = matmul(None, left, right).expanded(actual(dims_of(self._node), live))


class Rename(_Call):
    """A ``bind`` or ``order`` whose result has the very axes of its operand."""

    def __call__(self, values: Values, live: Live) -> None:
        values[self._node] = values[self._node.args[0]]


def _only_renames(cut: Cut, node: Node) -> bool:
    if node.op not in ("bind", "order") or node.args[0] in cut.numbers:
        return False
    before, dims = cut.layout(node.args[0]), node.params["dims"]
    if node.op == "order":
        return same_dims(before, (*dims_of(node), *dims))
    in_order = node.params["axes"] == tuple(range(len(dims)))
    return in_order and same_dims((*before, *dims), dims_of(node))
