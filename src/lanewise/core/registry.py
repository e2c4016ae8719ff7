"""The table of ops: what each torch call is, and how it acts on tensors with dims."""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar, TypeVar

Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)

_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in (
        *("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow"),
        *("and", "or", "xor", "lshift", "rshift"),
    )
) | {"__setitem__"}


@dataclass(slots=True, eq=False)
class Op:
    """Every spelling of one name. Each handler is called as ``handler(func, *args, **kwargs)`` and
    may decline with NotImplemented.

    ``lower`` rewrites a call as other calls, before any interpreter sees it. It gets the user's
    own arguments, and runs for calls on plain tensors too while a scope catches them.

    ``rule`` runs the call eagerly. It gets a ``Batched`` for each tensor with dims and plain
    tensors for the rest, and returns likewise. If the op writes, its first argument has the dims of
    all others. If it is random, it must not write, and its second parameter is the dims that get
    draws of their own besides those of its arguments.

    ``shortcut(scope, func, args)`` may run an eager call without keywords at once, or give None.

    ``write_back`` makes a copying op act as a view: ``write_back(result, *args)`` stores the
    changed result in the first argument.
    """

    name: str
    lower: Handler | None = None
    rule: Handler | None = None
    write_back: Handler | None = None
    shortcut: Handler | None = None
    writes: bool = False
    random: bool = False
    draws_in_place: bool = False
    fresh: bool = False  # the result never aliases an argument
    primitive: bool = False  # the function is ours, so the rule runs for plain tensors too

    fallback: ClassVar[Handler]  # the rule of ops that have none, or whose own declined


_by_name: dict[str, Op] = {}
_by_function: dict[Any, Op] = {}
known_op = _by_function.get


def op_named(name: str) -> Op:
    if name not in _by_name:
        in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        _by_name[name] = Op(name, writes=in_place)
    return _by_name[name]


def op_of(func: Any) -> Op:
    op = _by_function.get(func)
    if op is None:
        op = _by_function[func] = op_named(name_of(func))
    return op


def name_of(func: Any) -> str:
    """``add`` for a function or method, ``T`` and ``T=`` for reading and setting a property,
    ``linalg_norm`` in a namespace, ``F.relu`` for what ``torch.nn.functional`` writes in Python,
    ``aten.add`` for an operator, and the full dotted name for the rest."""
    name: str = func.__name__
    if name in ("__get__", "__set__"):
        descriptor = func.__self__
        attribute = getattr(descriptor, "fget", descriptor).__name__
        return attribute if name == "__get__" else f"{attribute}="
    module = getattr(func, "__module__", None) or "torch"
    if module.startswith("torch._ops."):
        return f"{module.removeprefix('torch._ops.')}.{name.partition('.')[0]}"
    if not isinstance(func, FunctionType) or module in ("torch._tensor", "torch.functional"):
        return name
    return f"F.{name}" if module == "torch.nn.functional" else f"{module}.{name}"


def _registrar(field: str, names: tuple[Any, ...], traits: dict[str, bool]) -> Callable[[H], H]:
    def register(handler: H) -> H:
        for name in names:
            op = op_named(name) if isinstance(name, str) else op_of(name)
            setattr(op, field, handler)
            for trait, value in traits.items():
                setattr(op, trait, value)
        return handler

    return register


def rule(*names: Any, **traits: bool) -> Callable[[H], H]:
    """Registers the eager rule of ops given by name or by function."""
    return _registrar("rule", names, traits)


def shortcut(*names: Any) -> Callable[[H], H]:
    return _registrar("shortcut", names, {})


def lowering(*names: Any, **traits: bool) -> Callable[[H], H]:
    """Registers how ops given by name or by function are rewritten as other calls."""
    return _registrar("lower", names, traits)
