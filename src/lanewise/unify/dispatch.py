"""Calling the function whose pattern fits the arguments best."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

from lanewise.unify.index import Index
from lanewise.unify.solve import unify
from lanewise.unify.specificity import ordering, variable_names
from lanewise.unify.terms import FrozenDict, fold, hashable, isvar, parts, subterms


class Dispatcher:
    """A function with a body for each pattern of arguments. The most specific pattern wins."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.funcs: dict[tuple, Callable] = {}
        self._index = Index()

    @property
    def ordering(self) -> list[tuple]:
        """The signatures, the preferred ones first."""
        return ordering(self.funcs)

    def add(self, signature: Sequence, func: Callable) -> None:
        """Call ``func`` for arguments that match. It replaces any function of that signature."""
        if not isinstance(signature, tuple | list):
            raise TypeError(f"a signature is a tuple of patterns; write ({signature!r},)")
        if not callable(func):
            raise TypeError(f"{self.name} needs a function for each signature, not {func!r}")
        frozen = _freeze(signature)
        alike = self._index.entries_for(frozen)
        key = next((known for known in alike if unify(known, frozen) == {}), None)
        if key is None:
            key = frozen if hashable(frozen) else _UnhashableSignature(frozen)
            alike.append(key)
            alike.sort(key=variable_names, reverse=True)
        self.funcs[key] = func

    def register(self, *signature: Any) -> Callable[[Callable], "Dispatcher"]:
        """``add`` as a decorator, which returns the dispatcher."""

        def decorate(func: Callable) -> Dispatcher:
            self.add(signature, func)
            return self

        return decorate

    def resolve(self, args: Sequence) -> tuple[Callable, dict]:
        """The function for these arguments, and the values of its signature's variables."""
        frozen = _freeze(args)
        has_variables = any(map(isvar, subterms(frozen)))
        for signature in self.ordering if has_variables else self._index.candidates(frozen):
            bindings = unify(frozen, signature)
            if bindings is not False:
                return self.funcs[signature], bindings
        raise NotImplementedError(
            f"no signature of {self.name} matches {reprlib.repr(tuple(args))}; "
            f"it has {reprlib.repr(self.ordering)}"
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        func, _ = self.resolve(args)
        return func(*args, **kwargs)


class VarDispatcher(Dispatcher):
    """A dispatcher that passes the values of the pattern's variables, by name."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        func, bindings = self.resolve(args)
        return func(**{getattr(key, "token", key): value for key, value in bindings.items()})


_process_namespace: dict[str, Dispatcher] = {}


def match(
    *signature: Any,
    namespace: dict[str, Dispatcher] = _process_namespace,
    Dispatcher: type[Dispatcher] = Dispatcher,
) -> Callable[[Callable], Dispatcher]:
    """Add the decorated function to the dispatcher that ``namespace`` keeps under its name."""

    def decorate(func: Callable) -> Any:
        if func.__name__ not in namespace:
            namespace[func.__name__] = Dispatcher(func.__name__)
        return namespace[func.__name__].register(*signature)(func)

    return decorate


class _UnhashableSignature(tuple):
    """Lets a signature that holds a slice, an array or a mutable dataclass be a key of a dict."""

    def __hash__(self) -> int:
        return id(self)


def _freeze(root: Sequence) -> tuple:
    """The term with tuples for its lists, and frozensets for its dicts and sets."""

    def children(term: Any) -> Sequence | None:
        return parts(term) if isinstance(term, tuple | list | dict) else None

    def combine(term: Any, values: list) -> Any:
        if not isinstance(term, dict):
            return tuple(values)
        items = zip(term, values, strict=True)
        return FrozenDict(items) if hashable(tuple(values)) else dict(items)

    def leaf(term: Any) -> Any:
        return frozenset(term) if isinstance(term, set) else term

    return fold(tuple(root), children, combine, leaf)
