"""What the pattern and the replacement of a rule are written with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lanewise.core.dim import Dim
from lanewise.graph.build import Axis, Builder, type_of
from lanewise.graph.ir import REDUCTIONS, Node
from lanewise.graph.pointwise import POINTWISE

ALONG_AXES = REDUCTIONS | {"softmax", "norm"}
_OPERATORS = {
    **{name: name for name in "add sub mul pow matmul".split()},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "truediv": "div",
    "floordiv": "floor_divide",
    "mod": "remainder",
}


class Axes:
    """What a reduction runs over. Dims overload ``==``, so a tuple of them would not unify."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = tuple(axes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Axes) and set(self.axes) == set(other.axes)

    def __hash__(self) -> int:
        return hash(frozenset(self.axes))


class Expression:
    """An op on expressions and numbers; or a leaf, whose one operand is a variable or a node."""

    __slots__ = ("op", "operands")

    def __init__(self, op: str | None, *operands: Any) -> None:
        self.op, self.operands = op, operands

    @property
    def node(self) -> Node:
        if self.op is not None or not isinstance(self.operands[0], Node):
            raise TypeError("only a matched tensor has a type or a value; ask in the rule's guard")
        return self.operands[0]

    @property
    def dtype(self) -> torch.dtype:
        return type_of(self.node).dtype

    @property
    def shape(self) -> torch.Size:
        return torch.Size(type_of(self.node).shape)

    @property
    def dims(self) -> tuple[Dim, ...]:
        return type_of(self.node).dims

    @property
    def value(self) -> Any:
        """The number, if this is a 0-d constant; else None."""
        return number_in(self.node)

    def __getattr__(self, name: str) -> Callable[..., Expression]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: _applied(name, (self, *args), kwargs)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Expression:
        return _applied(func.__name__.removeprefix("special_"), args, kwargs or {})

    def __rtruediv__(self, other: Any) -> Expression:
        return Expression("reciprocal", self) * other  # as torch spells it

    def __neg__(self) -> Expression:
        return Expression("neg", self)

    def __abs__(self) -> Expression:
        return Expression("abs", self)

    def __invert__(self) -> Expression:
        return Expression("bitwise_not", self)

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on a tensor; test .value, or use torch.where")

    __mul__: Callable[[Any], Expression]


def _operator(op: str, *, reflected: bool = False) -> Callable[[Expression, Any], Expression]:
    return lambda self, other: _applied(op, (other, self) if reflected else (self, other), {})


for _name, _op in _OPERATORS.items():
    setattr(Expression, f"__{_name}__", _operator(_op))
    if _name != "truediv":
        setattr(Expression, f"__r{_name}__", _operator(_op, reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Expression, f"__{_name}__", _operator(_name))


def _applied(op: str, args: tuple, kwargs: dict[str, Any]) -> Expression:
    if op in ALONG_AXES and len(args) + len(kwargs) <= 2 and set(kwargs) <= {"dim"}:
        return Expression(op, *(*args, *kwargs.values(), None)[:2])
    arity = 2 if op == "matmul" else POINTWISE[op].arity if op in POINTWISE else None
    if (
        kwargs
        or len(args) != arity
        or not all(isinstance(x, Expression | int | float) for x in args)
    ):
        raise TypeError(
            f"a rule cannot use {op} like this; it may use pointwise ops on its arguments and on "
            "numbers, reductions and softmax with just their axes, and @"
        )
    return Expression(op, *args)


def number_in(node: Node) -> Any:
    return node.params["value"] if node.op == "constant" and not type_of(node).shape else None


def axes_for(given: Any, rank: int) -> tuple[Axis, ...]:
    if isinstance(given, Axes):
        return given.axes
    listed = range(rank) if given is None else given if isinstance(given, Sequence) else [given]
    return tuple(axis % rank for axis in listed) if rank else ()


def built(expression: Expression, builder: Builder) -> Node:
    if expression.op is None:
        return expression.node
    op = expression.op
    operands: list[Any] = [
        built(x, builder) if isinstance(x, Expression) else x for x in expression.operands
    ]
    if op in ALONG_AXES:
        x, over = operands[0], axes_for(operands[1], len(type_of(operands[0]).shape))
        return builder.softmax(x, over) if op == "softmax" else builder.reduce(op, x, over)
    return builder.matmul(*operands) if op == "matmul" else builder.pointwise(op, *operands)
