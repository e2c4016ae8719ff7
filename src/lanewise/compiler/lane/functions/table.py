"""The table of functions, and the pass that expands them."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

from lanewise.compiler.lane.builder import Scalar
from lanewise.compiler.lane.program import Program, Statement
from lanewise.compiler.lane.rewriter import Rewriter

Expansion = TypeVar("Expansion", bound=Callable[..., Scalar])


class Function(NamedTuple):
    expansion: Callable[..., Scalar]
    arity: int | None  # None for any number from one
    integers: bool  # whether it takes integers as well as floats


FUNCTIONS: dict[str, Function] = {}


def _register(expansion: Callable[..., Scalar], *, integers: bool) -> None:
    code = expansion.__code__
    arity = None if code.co_flags & inspect.CO_VARARGS else code.co_argcount
    FUNCTIONS[expansion.__name__] = Function(expansion, arity, integers)


def of_floats(expansion: Expansion) -> Expansion:
    _register(expansion, integers=False)
    return expansion


def of_numbers(expansion: Expansion) -> Expansion:
    _register(expansion, integers=True)
    return expansion


def expand(program: Program, keep: Collection[str] = frozenset()) -> Program:
    """Turn functions into arithmetic, but for those in ``keep`` when their operands are floats."""
    return _Expander(keep).rewrite(program)


class _Expander(Rewriter):
    def __init__(self, keep: Collection[str]) -> None:
        super().__init__()
        self.keep = keep

    def statement(self, statement: Statement, args: list[Scalar]) -> Sequence[Scalar]:
        function = FUNCTIONS.get(statement.op)
        if function is None or (statement.op in self.keep and args[0].dtype.is_floating_point):
            return super().statement(statement, args)
        return [function.expansion(*args)]
