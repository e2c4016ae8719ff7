"""The Python state that some functions and objects can reach, and whether it has changed."""

from __future__ import annotations

import array
import copy
import dis
import functools
import io
import os
import site
import sys
import sysconfig
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from lanewise.core.dim import Dim
from lanewise.core.torch_private import global_module_hooks

MAX_VALUES = 200_000

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()

_FOUNDATIONS = ("torch", "numpy", "lanewise")
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.USER_SITE)
    if folder
)
# Where the foundations' objects hold the user's settings.
_DATA = ("argparse", "collections", "configparser", "torch.distributions", "torch.optim")
_LOOKUPS = frozenset({"getattr", "hasattr", "vars", "__dict__"})
_ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None), torch.dtype, torch.device})


def package_of(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def is_foundation(module_name: str | None) -> bool:
    """Whether the module is part of Python, torch, NumPy or Lanewise."""
    package = package_of(module_name)
    if package not in sys.stdlib_module_names:
        return package in _FOUNDATIONS
    return not _lies_outside(getattr(sys.modules.get(package), "__file__", None))


def _lies_outside(filename: str | None) -> bool:
    return bool(filename) and not filename.startswith(_INSTALLED)  # type: ignore[union-attr]


def is_users(module_name: str | None, packages: Collection[str] = ()) -> bool:
    """Whether the module is not an installed library, or is in one of these packages."""
    if is_foundation(module_name):
        return False
    filename = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return not filename or _lies_outside(filename) or package_of(module_name) in packages


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return tuple(dict.fromkeys(code.co_names + sum(inner, ())))


@functools.lru_cache(maxsize=4096)
def _imports_in(code: CodeType) -> tuple[str, ...]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
    inner = (_imports_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return sum(inner, tuple(own))


def content_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def fill(cell: CellType, value: Any) -> None:
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


class Holder:
    """Something mutable. The first ``len(labels)`` of its contents can be replaced one by one."""

    def __init__(self, owner: Any, labels: Sequence[Any]) -> None:
        self.owner, self.labels = owner, labels
        self.saved = self.contents()

    def contents(self) -> Sequence[Any]:
        raise NotImplementedError

    def put(self, position: int, value: Any) -> None:
        self.owner[self.labels[position]] = value

    def is_unchanged(self) -> bool:
        now = self.contents()
        return len(now) == len(self.saved) and all(map(is_, now, self.saved))

    def keeps_form(self) -> bool:
        return len(self.contents()) == len(self.saved)

    def restore(self) -> None:
        for position, (now, saved) in enumerate(zip(self.contents(), self.saved, strict=True)):
            if now is not saved:
                self.put(position, saved)


class _Dict(Holder):
    def contents(self) -> Sequence[Any]:
        return *self.owner.values(), *self.owner

    def keeps_form(self) -> bool:
        return list(self.owner) == self.labels

    def restore(self) -> None:
        self.owner.clear()
        self.owner.update(dict(zip(self.labels, self.saved, strict=False)))


class _List(Holder):
    def contents(self) -> Sequence[Any]:
        return tuple(self.owner)

    def restore(self) -> None:
        self.owner.clear()
        self.owner.extend(self.saved)


class _Globals(Holder):
    def contents(self) -> Sequence[Any]:
        get = self.owner.get
        return [get(name, MISSING) for name in self.labels]

    def put(self, position: int, value: Any) -> None:
        self.owner[self.labels[position]] = value
        if value is MISSING:
            del self.owner[self.labels[position]]


class _Cells(Holder):
    def contents(self) -> Sequence[Any]:
        return [content_of(cell) for cell in self.owner]

    def put(self, position: int, value: Any) -> None:
        fill(self.owner[position], value)


class _Attributes(Holder):
    def contents(self) -> Sequence[Any]:
        if isinstance(self.owner, type):
            return [vars(self.owner).get(name, MISSING) for name in self.labels]
        return [getattr(self.owner, name, MISSING) for name in self.labels]

    def put(self, position: int, value: Any) -> None:
        if value is MISSING:
            delattr(self.owner, self.labels[position])
        else:
            setattr(self.owner, self.labels[position], value)


class _Opaque(Holder):
    """A set or a buffer, which is compared as a whole."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner, ())
        self._copy = copy.copy(owner)

    def contents(self) -> Sequence[Any]:
        return ()

    def is_unchanged(self) -> bool:
        now, then = self.owner, self._copy
        if isinstance(now, np.ndarray):
            return now.shape == then.shape and now.tobytes() == then.tobytes()
        return bool(now == then)

    keeps_form = is_unchanged

    def restore(self) -> None:
        if isinstance(self.owner, set):
            self.owner.clear()
            self.owner.update(self._copy)
        else:
            self.owner[:] = self._copy


class Slot(NamedTuple):
    holder: Holder
    position: int

    @property
    def label(self) -> Any:
        return self.holder.labels[self.position]

    @property
    def saved(self) -> Any:
        return self.holder.saved[self.position]

    def get(self) -> Any:
        return self.holder.contents()[self.position]

    def put(self, value: Any) -> None:
        self.holder.put(self.position, value)


class Snapshot:
    """Follows closures, containers and attributes, and the globals of the user's own functions.

    ``skipped`` are cells whose contents are followed, but not watched.
    """

    def __init__(self, roots: Iterable[Any], skipped: Iterable[CellType] = ()) -> None:
        self.holders: list[Holder] = []
        self.seen: dict[int, Any] = {}
        self.places: Counter[int] = Counter()  # in how many each tensor is held, by id
        self.dims: set[Dim] = set()
        self.iterators: list[Iterator[Any]] = []
        self._pending = deque(roots)
        self._empty: list[Any] = []
        self._cells = set(map(id, skipped))
        self._watched_names: dict[int, set[str]] = {}
        self._names: dict[str, None] = {}
        self._absent: list[str] = []  # modules that the code imports, and that nothing has yet
        self._modules: list[ModuleType] = []
        self._packages = {package_of(getattr(root, "__module__", None)) for root in self._pending}
        self._room = MAX_VALUES
        while self._pending and self._room > 0:
            while self._pending and self._room > 0:
                item = self._pending.popleft()
                if isinstance(item, torch.Tensor):
                    self.places[id(item)] += 1
                if type(item) not in _ATOMS and id(item) not in self.seen:
                    self.seen[id(item)] = item
                    self._visit(item)
            for module in self._modules:
                self._watch_globals(
                    vars(module), self._names_used_in(vars(module), self._names, _LOOKUPS)
                )
        self.is_complete = self._room > 0

    def is_unchanged(self) -> bool:
        for holder in self.holders:
            if not holder.is_unchanged():
                return False
        return not any(self._empty)

    def misses_a_module(self) -> bool:
        """Whether the code has since imported a module, whose globals are not watched."""
        return any(name in sys.modules for name in self._absent)

    def slots(self, most_in_holder: int = MAX_VALUES) -> Iterator[Slot]:
        for holder in self.holders:
            if len(holder.labels) <= most_in_holder:
                yield from (Slot(holder, position) for position in range(len(holder.labels)))

    def reshaped(self) -> Any:
        """A container that has gained or lost entries, or None."""
        changed = (holder.owner for holder in self.holders if not holder.keeps_form())
        return next(filter(None, self._empty), next(changed, None))

    def changed_slots(self) -> list[Slot]:
        """Ask only if nothing is reshaped."""
        return [
            Slot(holder, position)
            for holder in self.holders
            if not holder.is_unchanged()
            for position, now in enumerate(holder.contents()[: len(holder.labels)])
            if now is not holder.saved[position]
        ]

    def restore(self) -> None:
        for container in self._empty:
            container.clear()
        for holder in self.holders:
            if not holder.is_unchanged():
                holder.restore()

    def _hold(self, holder: Holder) -> None:
        self.holders.append(holder)
        self._follow(holder.saved)

    def _follow(self, values: Collection[Any]) -> None:
        self._room -= len(values)
        self._pending.extend(values)

    def _visit(self, item: Any) -> None:
        if isinstance(item, torch.Tensor):
            return
        if isinstance(item, FunctionType):
            self._visit_function(item)
        elif isinstance(item, MethodType):
            self._follow([item.__self__, item.__func__])
        elif isinstance(item, ModuleType):
            if is_users(item.__name__, self._packages):
                self._modules.append(item)
        elif isinstance(item, type):
            if is_users(item.__module__, self._packages):
                self._hold(_Attributes(item, [n for n in vars(item) if n != "__slotnames__"]))
                self._follow(item.__bases__)
        elif isinstance(item, Dim):
            self.dims.add(item)
        elif isinstance(item, functools.partial):
            self._follow([item.func, item.args, item.keywords])
        elif isinstance(item, property):
            self._follow([item.fget])
        elif isinstance(item, staticmethod | classmethod):
            self._follow([item.__func__])
        else:
            self._visit_contents(item)
            self._visit_attributes(item)

    def _visit_function(self, function: FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        fresh = {}
        for name, cell in cells:
            if id(cell) in self._cells:
                self._follow([content_of(cell)])
            else:
                self._cells.add(id(cell))
                fresh[name] = cell
        if not is_users(function.__globals__.get("__name__"), self._packages):
            self._follow([content_of(cell) for cell in fresh.values()])
            return
        if fresh:
            self._hold(_Cells(list(fresh.values()), list(fresh)))
        if function.__defaults__ or function.__kwdefaults__:
            self._hold(_Attributes(function, ["__defaults__", "__kwdefaults__"]))
        names = _names_in(function.__code__)
        self._names.update(dict.fromkeys(names))
        namespace = function.__globals__
        self._watch_globals(namespace, self._names_used_in(namespace, names, {"globals"}))
        self._follow([function.__dict__])
        if "environ" in names or "getenv" in names:
            self._follow([vars(os.environ)])
        for name in _imports_in(function.__code__):
            package = namespace.get("__package__")
            for meant in (name, package_of(name), package, f"{package}.{name}"):
                if meant in sys.modules:
                    self._follow([sys.modules[meant]])
                elif meant:
                    self._absent.append(meant)

    @staticmethod
    def _names_used_in(
        namespace: dict[str, Any], names: Collection[str], lookups: Set[str]
    ) -> list[str]:
        """Code that looks names up by string may read any."""
        if lookups.isdisjoint(names):
            return list(names)
        return [*names, *(name for name in namespace if not name.startswith("_"))]

    def _watch_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        watched = self._watched_names.setdefault(id(namespace), set())
        if fresh := [name for name in names if name not in watched]:
            watched.update(fresh)
            self._hold(_Globals(namespace, fresh))

    def _visit_contents(self, item: Any) -> None:
        if isinstance(item, tuple | frozenset):
            self._follow(item)
        elif isinstance(item, dict | list | set | deque) and not item:
            self._empty.append(item)
        elif isinstance(item, dict):
            self._hold(_Dict(item, list(item)))
        elif isinstance(item, list | deque):
            self._hold(_List(item, range(len(item))))
        elif isinstance(item, set | bytearray | array.array | np.ndarray):
            self._room -= item.size // 64 if isinstance(item, np.ndarray) else len(item) // 64
            if self._room > 0:
                self.holders.append(_Opaque(item))
        elif isinstance(item, Iterator) and not isinstance(item, io.IOBase):
            self.iterators.append(item)

    def _visit_attributes(self, item: Any) -> None:
        kind = type(item)
        is_data = isinstance(item, torch.nn.Module | SimpleNamespace)
        if isinstance(item, torch.nn.Module):
            self._follow(global_module_hooks)
        if is_foundation(kind.__module__) and not (is_data or kind.__module__.startswith(_DATA)):
            wrapped = getattr(item, "__dict__", {}).get("__wrapped__")
            self._follow([wrapped] if package_of(kind.__module__) == "lanewise" else [])
            return
        self._follow([kind, getattr(item, "__dict__", None)])
        declared = (vars(base).get("__slots__", ()) for base in kind.__mro__)
        names = [n for group in declared for n in ([group] if type(group) is str else group)]
        if names := [name for name in names if not name.startswith("__")]:
            self._hold(_Attributes(item, names))
