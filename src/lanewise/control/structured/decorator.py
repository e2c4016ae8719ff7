"""The decorator that users apply."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from types import FunctionType
from typing import Any, TypeVar, cast
from weakref import WeakSet

from lanewise.control.choices import Choice
from lanewise.control.functional import dims_among
from lanewise.control.structured.aliases import watches, watching
from lanewise.control.structured.source import converted, prepared
from lanewise.control.structured.statements import Unsupported
from lanewise.core.authorship import is_foundation
from lanewise.core.dispatch import entering
from lanewise.core.reading import released
from lanewise.core.scope import current_scope
from lanewise.core.stand_in import StandIn
from lanewise.core.tensor import Tensor
from lanewise.core.trees import arguments_in, map_leaves

F = TypeVar("F", bound=Callable[..., Any])


_made: WeakSet[Callable[..., Any]] = WeakSet()


def structured(fn: F) -> F:
    """Lets the lanes that part ways in ``fn``, or in the user's functions that it calls, rejoin.

    Its ``if``, ``while``, ``for``, ``and``, ``or`` and conditional expressions become ``cond``
    and ``while_loop``. On plain tensors it does what it did before.
    """
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(structured(fn.__func__))
    if not callable(fn):
        raise TypeError(f"@lw.structured needs a function, not {fn!r}")
    if isinstance(fn, FunctionType) and fn in _made:
        return fn
    rewritten = _converted(fn) if isinstance(fn, FunctionType) else None

    @functools.wraps(fn, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return run_rewritten(rewritten or prepared(fn), args, kwargs)

    _made.add(function)
    return cast(F, function)


def run_rewritten(fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    scope, given = current_scope(), arguments_in((args, kwargs))
    mapped = scope.mapped | dims_among(given)
    has_dims = any(isinstance(x, Tensor | StandIn) for x in given)
    if mapped == scope.mapped if scope.catching else not has_dims:
        return fn(*args, **kwargs)
    # As under vmap, what the function creates can then come to differ by lane.
    with entering(mapped=mapped), watching() if watches.get() is None else nullcontext():
        result = map_leaves(_resolved, fn(*args, **kwargs), reuse=True)
    return map_leaves(released, result, reuse=True)


def _resolved(leaf: Any) -> Any:
    return leaf.as_tensor() if isinstance(leaf, Choice) else leaf


def _converted(fn: FunctionType) -> FunctionType:
    code = fn.__code__
    if is_foundation(fn.__globals__.get("__name__")):
        name = getattr(fn, "__wrapped__", fn).__name__
        raise TypeError(
            f"@lw.structured got a library's function or wrapper in place of {name}'s own code; "
            "put it directly above the def, below any other decorator"
        )
    try:
        return converted(fn)
    except Unsupported as error:
        raise SyntaxError(
            f"@lw.structured cannot rewrite {fn.__name__}, because {error.reason}; "
            "use lw.cond and lw.while_loop, or plain vmap",
            (code.co_filename, error.line, None, None),
        ) from None
