"""Rewrites expressions that ask for a truth value, call something or index something."""

import ast
from collections.abc import Sequence
from typing import Any

from lanewise.control.structured.liveness import Names, parameters_of
from lanewise.ops.shortcuts import UNARY

# The closure variable through which rewritten code reaches the runtime.
RUNTIME = "_lanewise_"

SIMPLE_CALLS = (*UNARY, "relu", "sum", "max", "min")
# Its plan takes a Python frame for each operator. A longer one is run in parts.
_LONGEST_FORMULA = 32
_SPECIAL_METHODS: dict[type, str] = {
    ast.Add: "__add__",
    ast.Sub: "__sub__",
    ast.Mult: "__mul__",
    ast.Div: "__truediv__",
    ast.MatMult: "__matmul__",
    ast.Lt: "__lt__",
    ast.LtE: "__le__",
    ast.Gt: "__gt__",
    ast.GtE: "__ge__",
}


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def runtime_call(name: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(load(RUNTIME), name, ast.Load()), list(args), [])


def parameters(names: Sequence[str] = ()) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def deferred(body: ast.expr, *names: str) -> ast.Lambda:
    return ast.Lambda(parameters(names), body)


def can_be_deferred(*nodes: ast.AST) -> bool:
    """A lambda would change the meaning of these."""
    scoped = (ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Await)
    return not any(isinstance(inner, scoped) for node in nodes for inner in ast.walk(node))


def for_loop(test: ast.expr) -> ast.expr:
    """A result of ``Expressions.test``, for a loop that only counts the lanes that pass it."""
    match test:
        case ast.Call(ast.Attribute(ast.Name(owner), "truth"), [value]) if owner == RUNTIME:
            return ast.copy_location(runtime_call("verdict", value), test)
    return test


def _comparison(left: ast.expr, sign: ast.cmpop, right: ast.expr) -> ast.expr:
    is_with_none = isinstance(right, ast.Constant) and right.value is None
    if not isinstance(sign, ast.Is | ast.IsNot) or is_with_none:
        return ast.Compare(left, [sign], [right])
    same = runtime_call("identical", left, right)
    return same if isinstance(sign, ast.Is) else runtime_call("negated", same)


def _operands_of(node: ast.AST) -> list[ast.expr]:
    """Those of an operator or call that ``temporaries`` has; none for any other node."""
    match node:
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            return [left, right] if type(sign) in _SPECIAL_METHODS else []
        case ast.Call(ast.Attribute(receiver, name), [], []) if name in SIMPLE_CALLS:
            return [receiver]
        case ast.Call(ast.Attribute(_, name), [operand], []) if name in SIMPLE_CALLS:
            return [] if isinstance(operand, ast.Starred) else [operand]
    return []


def _as_formula(node: ast.expr) -> ast.expr | None:
    """The call of ``formulas.formula`` for two or more operators on only names and numbers."""
    backwards: list[str | ast.expr] = []
    operators, pending = 0, [node]
    while pending and operators <= _LONGEST_FORMULA:
        part = pending.pop()
        if inner := _operands_of(part):
            name, operators = _name_of(part), operators + 1
            match part:
                case ast.Call(ast.Attribute(owner), [_]):
                    pending.append(owner)
                case ast.Call():
                    name = f".{name}"
            backwards.append(name)
            pending += inner
        elif _is_name_or_number(part):
            backwards.append(part)
        else:
            return None
    if not 1 < operators <= _LONGEST_FORMULA:
        return None
    parts = backwards[::-1]
    operands = {ast.dump(part): part for part in parts if isinstance(part, ast.expr)}
    tokens = (x if isinstance(x, str) else str([*operands].index(ast.dump(x))) for x in parts)
    call = runtime_call("formula", ast.Constant(" ".join(tokens)), *operands.values())
    return ast.copy_location(call, node)


def _is_name_or_number(node: ast.expr) -> bool:
    match node:
        case ast.Constant(value) | ast.UnaryOp(ast.USub(), ast.Constant(value)):
            return type(value) in (int, float)
    return isinstance(node, ast.Name)


def _name_of(node: Any) -> str:
    """That of the method behind a node that has ``_operands_of``."""
    if isinstance(node, ast.Call):
        return node.func.attr  # type: ignore[attr-defined]
    return _SPECIAL_METHODS[type(node.op if isinstance(node, ast.BinOp) else node.ops[0])]


class Expressions(ast.NodeTransformer):
    """``unsure`` are the variables that may be bound in only some lanes."""

    def __init__(self, unsure: Names, receiver: str | None) -> None:
        self._unsure, self._receiver = unsure, receiver

    def visit(self, node: Any) -> Any:
        operands = _operands_of(node)
        if any(map(_operands_of, operands)) and can_be_deferred(node):
            return ast.copy_location(runtime_call("finished", self._temporary(node)), node)
        new = super().visit(node)
        return new if new is node else ast.copy_location(new, node)

    def _temporary(self, node: Any, in_formula: bool = False) -> ast.expr:
        """An expression whose value only ``temporaries`` may take."""
        if not (operands := _operands_of(node)):
            return self.visit(node)
        if not in_formula and (at_once := _as_formula(node)):
            either = ast.BoolOp(ast.Or(), [at_once, self._temporary(node, in_formula=True)])
            return ast.copy_location(either, node)
        head: list[Any] = ["applied", ast.Constant(_name_of(node))]
        if isinstance(node, ast.Call) and node.args:
            head = ["function", head[1], self.visit(node.func)]
        given = [self._temporary(operand, in_formula) for operand in operands]
        return ast.copy_location(runtime_call(*head, *given), node)

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and can_be_deferred(*node.values[1:]):
            return ast.copy_location(self._chain(node.op, list(map(self.test, node.values))), node)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return self.visit(node)
        value = self._temporary(node) if can_be_deferred(node) else self.visit(node)
        return ast.copy_location(runtime_call("truth", value), node)

    @staticmethod
    def _chain(op: ast.boolop, values: list[ast.expr]) -> ast.expr:
        *firsts, result = values
        for value in reversed(firsts):
            name = "both" if isinstance(op, ast.And) else "either"
            result = ast.copy_location(runtime_call(name, value, deferred(result)), value)
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not can_be_deferred(*node.values[1:]):
            return self.generic_visit(node)
        return self._chain(node.op, list(map(self.visit, node.values)))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return runtime_call("negated", self.test(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not can_be_deferred(node.body, node.orelse):
            return self.generic_visit(node)
        sides = (deferred(self.visit(side)) for side in (node.body, node.orelse))
        return runtime_call("branch", self.test(node.test), *sides)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_chain = len(node.ops) > 1 and can_be_deferred(*node.comparators)
        self.generic_visit(node)
        if len(node.ops) == 1:
            return _comparison(node.left, node.ops[0], node.comparators[0])
        if not is_chain:
            return node
        links = [
            ast.Tuple(
                [deferred(_comparison(load("a"), op, load("b")), "a", "b"), deferred(operand)],
                ast.Load(),
            )
            for op, operand in zip(node.ops, node.comparators, strict=True)
        ]
        return runtime_call("compare", node.left, *links)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_super = isinstance(node.func, ast.Name) and node.func.id == "super"
        if is_super and not node.args and self._receiver:
            # Without arguments it would look for them in the function that a block becomes.
            node.args = [load("__class__"), load(self._receiver)]
        self.generic_visit(node)
        node.func = ast.copy_location(runtime_call("callee", node.func), node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        is_single = not isinstance(node.slice, ast.Constant | ast.Slice | ast.Tuple | ast.Starred)
        self.generic_visit(node)
        if is_single and isinstance(node.ctx, ast.Load):
            return runtime_call("element", node.value, node.slice)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if isinstance(node.ctx, ast.Load) and node.id in self._unsure:
            return runtime_call("bound", node)
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        node.args = self.visit(node.args)
        inner = Expressions(self._unsure - parameters_of(node), None)
        node.body = inner.visit(node.body)
        return node

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        node.guard = node.guard and self.visit(node.guard)
        node.body = list(map(self.visit, node.body))
        return node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return node
