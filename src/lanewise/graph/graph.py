"""A traced function, as users hold it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from lanewise.control.merge import describe, same_constant
from lanewise.core.errors import Untraceable
from lanewise.core.reading import released
from lanewise.core.scope import current_scope
from lanewise.core.trees import leaves_with_paths, map_leaves
from lanewise.graph.calls import autocasting
from lanewise.graph.evaluate import Evaluator
from lanewise.graph.printer import format_region
from lanewise.graph.tracing import Arguments, Recording, record
from lanewise.graph.verify import verify

if TYPE_CHECKING:
    import graphviz

    from lanewise.graph.rewrite.rules import Rule


def trace(fn: Callable[..., Any]) -> Callable[..., Graph]:
    """A function that takes the arguments of ``fn`` and gives the graph of that call.

    The graph holds every branch, and loops stay rolled. Only the types of the tensors are used.
    """
    if not callable(fn):
        raise TypeError(f"trace needs a function, not {describe(fn)}")

    @functools.wraps(fn, updated=())
    def traced(*args: Any, **kwargs: Any) -> Graph:
        arguments = Arguments(args, kwargs)
        try:
            recording = record(fn, arguments)
        except Untraceable as refusal:
            raise RuntimeError(f"cannot trace {refusal.source}: {refusal.reason}") from None
        return Graph(recording, map_leaves(_Slot, arguments.tree))

    return traced


class _Slot:
    """What a graph was traced with in place of one leaf of its arguments."""

    def __init__(self, leaf: Any) -> None:
        self.is_tensor = isinstance(leaf, torch.Tensor)
        self.description = describe(leaf)
        self.constant = None if self.is_tensor else leaf
        self.identity = id(leaf)

    def takes(self, leaf: Any) -> bool:
        if self.is_tensor:
            return isinstance(leaf, torch.Tensor) and describe(leaf) == self.description
        return same_constant(self.constant, leaf)


class Graph:
    """What ``lw.trace`` gives. Call it like the function, with tensors of the traced types."""

    def __init__(self, recording: Recording, slots: tuple[tuple, dict[str, Any]]) -> None:
        verify(recording.region)
        self._recording, self._slots = recording, slots

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recording, lanes = self._recording, current_scope().lane_dims()
        inputs = [*recording.given(self._checked(args, kwargs)), *recording.captured]
        # Autograd may need what is about to be overwritten.
        own = [x.clone() if k in recording.written else x for k, x in enumerate(inputs)]
        with autocasting(()):
            evaluator = Evaluator(dict(zip(recording.stand_ins, lanes, strict=False)))
            results = evaluator.region(recording.region, own, {})
        results = [
            released(x if k in recording.views_of_params else x.clone())
            for k, x in enumerate(results)
        ]
        return recording.delivered(inputs, results)

    def _checked(self, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
        """The leaves of the arguments, in the traced order."""
        wanted, given = _by_path(*self._slots), _by_path(args, kwargs)
        if wanted.keys() != given.keys():
            raise TypeError(f"the graph takes {list(wanted)}, but got {list(given)}")
        firsts: dict[int, str] = {}
        for path, slot in wanted.items():
            if not slot.takes(given[path]):
                raise ValueError(
                    f"{path} is {describe(given[path])}, but the graph was traced with "
                    f"{slot.description}; trace it again, or use lw.compile"
                )
            first = firsts.setdefault(slot.identity, path)
            if slot.is_tensor and given[first] is not given[path]:
                raise ValueError(
                    f"the graph was traced with one tensor as both {first} and {path}; "
                    "trace it again with two"
                )
        return [given[path] for path in wanted]

    def __str__(self) -> str:
        return format_region(self._recording.region)

    __repr__ = __str__

    def rewrite(self, *rules: Rule, exact: bool = False) -> Graph:
        """A graph after the built-in rules and these. With ``exact``, none changes rounding."""
        from lanewise.graph.rewrite import optimize

        region, _ = optimize(self._recording.region, rules, exact=exact)
        return Graph(replace(self._recording, region=region), self._slots)

    def to_fx(self) -> torch.fx.GraphModule:
        """A module of plain torch ops. It takes the tensors among the arguments, in order."""
        from lanewise.graph.export import to_fx

        return to_fx(self._recording)

    def draw(self) -> graphviz.Digraph:
        """A picture, which needs the extra ``draw``. Notebooks show it by themselves."""
        from lanewise.graph.drawing import drawn

        return drawn(self._recording.region)

    def _repr_svg_(self) -> str | None:
        from lanewise.graph.drawing import as_svg

        return as_svg(self._recording.region)


def _by_path(args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(leaves_with_paths(args, "args")), **dict(leaves_with_paths(kwargs, "kwargs"))}
