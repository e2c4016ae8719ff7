"""One trace of a function: its graph, and how the graph stands for a call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum
from operator import is_
from types import ModuleType
from typing import Any

import numpy as np
import torch

from lanewise.control.choices import Choice
from lanewise.control.functional import dims_among
from lanewise.control.numbers import DTYPE_OF, Number
from lanewise.control.structured.aliases import watching
from lanewise.control.structured.source import prepared
from lanewise.core.dim import Dim
from lanewise.core.dispatch import entering
from lanewise.core.errors import Untraceable, refusals
from lanewise.core.frame import Frame
from lanewise.core.reach import MAX_VALUES, Snapshot
from lanewise.core.scope import current_scope
from lanewise.core.seeding import may_seed
from lanewise.core.switches import switch_back, switches
from lanewise.core.tensor import Tensor
from lanewise.core.torch_private import no_torch_function
from lanewise.core.trees import map_leaves, with_leaves
from lanewise.graph.ir import Node, Region
from lanewise.graph.tracing.arguments import Arguments
from lanewise.graph.tracing.generators import GeneratorWatch
from lanewise.graph.tracing.ragged import Ragged
from lanewise.graph.tracing.store import Store, is_traced
from lanewise.graph.tracing.tracer import Tracer

# Values that are told apart by equality. Anything else is watched as an object.
ATOMS = frozenset(
    {int, float, bool, complex, str, bytes, type(None), type(...), range}
    | {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)
_IMMUTABLE = (Dim, Enum, type, ModuleType, slice, np.generic, np.dtype)


@dataclass(slots=True)
class Recording:
    """The params of ``region`` are the argument leaves at ``passed``, and then ``captured``. Its
    results are those returned, and then the new contents of the params at ``written``."""

    region: Region
    passed: list[int]
    captured: list[torch.Tensor]
    written: list[int]
    differentiated: list[int]  # the params that require grad
    returned: Any
    same_as_param: dict[int, int]  # results that are the very tensor given
    views_of_params: set[int]
    snapshot: Snapshot  # of what the function could reach before it ran
    stand_ins: tuple[Dim, ...]  # for the lane dims of the scope that it was called in

    def given(self, leaves: Sequence[Any]) -> list[Any]:
        """The values of the params that come from the arguments."""
        return [x.tensor if type(x := leaves[k]) is Number else x for k in self.passed]

    def delivered(self, inputs: Sequence[Any], results: list[Any]) -> Any:
        """Makes the function's writes, and gives what it returns."""
        first = len(results) - len(self.written)
        for position, number in enumerate(self.written, first):
            inputs[number].copy_(results[position])
        for position, number in self.same_as_param.items():
            if isinstance(inputs[number], torch.Tensor):
                results[position] = inputs[number]
        return self.rebuilt(results)

    def rebuilt(self, results: Sequence[Any]) -> Any:
        if type(self.returned) is _Output and not self.returned.is_number:
            return results[0]

        def fill(leaf: Any) -> Any:
            if type(leaf) is not _Output:
                return leaf
            result = results[leaf.position]
            if not leaf.is_number:
                return result
            return Number(result) if isinstance(result, Tensor) else result.item()

        return map_leaves(fill, self.returned)


class _Output:
    __slots__ = ("is_number", "position")

    def __init__(self, position: int, is_number: bool) -> None:
        self.position, self.is_number = position, is_number


def record(
    fn: Callable[..., Any], arguments: Arguments, numbers: Collection[int] = ()
) -> Recording:
    """Raises Untraceable, and then leaves all as it was. The Python numbers among the leaves at
    ``numbers`` become params."""
    objects = [x for x in arguments.leaves if type(x) not in ATOMS and not torch.is_tensor(x)]
    snapshot = Snapshot([fn, *objects])
    if not snapshot.is_complete:
        raise Untraceable(
            f"the function can reach more than {MAX_VALUES:,} Python values, too many to watch "
            "for changes; keep large data in tensors"
        )
    generators, before = GeneratorWatch(snapshot), switches()
    noted: list[Untraceable] = []
    token = refusals.set(noted)
    try:
        recording = _Recorder(snapshot).record(fn, arguments, numbers)
        generators.check()
        if switches() != before:
            raise Untraceable("the function leaves grad mode, autocast or the default dtype set")
        if not snapshot.is_unchanged() and _holds_traced(Snapshot([fn, *objects])):
            raise Untraceable("the function stores a tensor in a Python object; return it instead")
        if noted:  # a bare ``except`` has swallowed it
            raise noted[0]
    except BaseException as error:
        snapshot.restore()
        generators.restore()
        switch_back(before)
        if noted and isinstance(error, Exception):
            raise noted[0] from None
        raise
    finally:
        refusals.reset(token)
    return recording


def _holds_traced(snapshot: Snapshot) -> bool:
    values = snapshot.seen.values()
    return any(is_traced(x) or isinstance(x, Number | Choice | Ragged) for x in values)


class _Recorder:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, scope = snapshot, current_scope()
        lanes = scope.lane_dims()
        self._frames = tuple(Frame(dim.size, "different") for dim in lanes)
        self._stand_ins = tuple(frame.dim for frame in self._frames)
        self._store = Store(dict(zip(lanes, self._stand_ins, strict=True)))
        self._passed = 0
        self._results: list[Node] = []
        self._outputs: dict[int, int] = {}
        self._same_as_param: dict[int, int] = {}
        self._views_of_params: set[int] = set()

    def record(self, fn: Any, arguments: Arguments, numbers: Collection[int]) -> Recording:
        store = self._store
        given, passed = self._admitted(arguments.leaves, numbers)
        args, kwargs = with_leaves(arguments.tree, given)
        self._passed, form = len(passed), Arguments(args, kwargs).form
        tracer = Tracer(store, may_seed(self._snapshot))
        mapped = dims_among(given)
        with entering(interpreter=tracer, frames=self._frames, lanes=None, mapped=mapped):
            with watching():
                result = prepared(fn)(*args, **kwargs)
            result = map_leaves(lambda x: x.as_tensor() if isinstance(x, Choice) else x, result)
            returned = map_leaves(self._output, result)
            written = self._written()
        after = Arguments(args, kwargs)
        if after.form != form or not all(map(is_, after.leaves, given)):
            raise Untraceable(
                "the function changes a list or dict that it was given; return a new one"
            )
        store.root.is_open = False
        captured = [item.given for item in store.inputs[len(passed) :]]
        return Recording(
            store.builder.region(self._results),
            passed,
            captured,
            written,
            [k for k, item in enumerate(store.inputs) if item.first.requires_grad],
            returned,
            self._same_as_param,
            self._views_of_params,
            self._snapshot,
            self._stand_ins,
        )

    def _admitted(self, given: list[Any], numbers: Collection[int]) -> tuple[list[Any], list[int]]:
        store, traced, passed = self._store, list(given), []
        firsts: dict[int, int] = {}
        for position, leaf in enumerate(given):
            tensor = leaf.tensor if isinstance(leaf, Number) else leaf
            if isinstance(tensor, torch.Tensor):
                if (first := firsts.setdefault(id(leaf), position)) == position:
                    passed.append(position)
                    admitted = store.admit(tensor)
                    traced[position] = admitted if tensor is leaf else Number(admitted)
                traced[position] = traced[first]
        for position in numbers:
            with no_torch_function():
                blank = torch.zeros((), dtype=DTYPE_OF[type(given[position])], device=store.device)
            passed.append(position)
            traced[position] = Number(store.admit(blank))
        return traced, passed

    def _output(self, leaf: Any) -> Any:
        leaf = leaf.tensor if isinstance(leaf, Ragged) else leaf
        tensor = leaf.tensor if isinstance(leaf, Number) else leaf
        if not isinstance(tensor, torch.Tensor):
            is_old = id(leaf) in self._snapshot.seen
            if type(leaf) in ATOMS or is_old or isinstance(leaf, _IMMUTABLE):
                return leaf
            raise Untraceable(
                f"the function returns a new {type(leaf).__name__}; a graph returns only tensors "
                "and numbers, in tuples, lists, dicts and dataclasses"
            )
        store = self._store
        traced = store.traced(tensor)
        if id(traced) not in self._outputs:
            position = self._outputs[id(traced)] = len(self._results)
            symbol = store.read(traced)
            self._results.append(store.builder.widened(symbol.node, symbol.dims))
            for number, item in enumerate(store.inputs):
                if item.traced._cell is traced._cell and self._is_lasting(number):
                    if item.traced is traced:
                        self._same_as_param[position] = number
                    self._views_of_params.add(position)
        return _Output(self._outputs[id(traced)], tensor is not leaf)

    def _is_lasting(self, number: int) -> bool:
        """Whether the input is not one that each call would make anew, as ``from_numpy`` does."""
        return number < self._passed or id(self._store.inputs[number].given) in self._snapshot.seen

    def _written(self) -> list[int]:
        store, written = self._store, []
        for number, item in enumerate(store.inputs):
            if item.traced._cell.value is item.first:
                continue
            if not self._is_lasting(number):
                raise Untraceable(
                    "the function writes to a tensor that a graph cannot keep track of"
                )
            written.append(number)
            self._results.append(store.content(item.traced._cell).node)
        return written
