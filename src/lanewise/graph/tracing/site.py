"""One torch call while it is being recorded, and the table of rules that record calls."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar

import torch

from lanewise.core.dim import Dim
from lanewise.core.switches import autocast_state
from lanewise.core.torch_private import no_torch_function
from lanewise.core.trees import map_arguments
from lanewise.graph.build import Builder, type_of, union
from lanewise.graph.calls import FIRST, Call, Operand
from lanewise.graph.ir import Node
from lanewise.graph.pointwise import POINTWISE
from lanewise.graph.tracing.probing import Outcome, probe
from lanewise.graph.tracing.store import Store
from lanewise.graph.tracing.symbols import Symbol
from lanewise.graph.tracing.views import Detached, Step
from lanewise.ops.promotion import is_inexact

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

# Each is called as ``rule(site, *args, **kwargs)`` with traced tensors, and returns what the call
# would. It declines with NotImplemented, or by having no parameter for an argument.
RULES: dict[str, Rule] = {}

_signature = cache(inspect.signature)


def records(names: str) -> Callable[[R], R]:
    def register(rule: R) -> R:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


class Site:
    def __init__(self, store: Store, name: str, func: Any, args: tuple, kwargs: dict) -> None:
        self.store, self.name, self.func = store, name, func
        self.tensors: list[Any] = []
        self.args, self.kwargs = map_arguments(self._admit, (args, kwargs))

    def _admit(self, arg: Any) -> Any:
        if not isinstance(arg, torch.Tensor):
            return arg
        self.tensors.append(self.store.traced(arg))
        return self.tensors[-1]

    def by_rule(self) -> Any:
        if (rule := RULES.get(self.name)) is None:
            return NotImplemented
        try:
            _signature(rule).bind(self, *self.args, **self.kwargs)
        except TypeError:
            return NotImplemented
        return rule(self, *self.args, **self.kwargs)

    @property
    def builder(self) -> Builder:
        return self.store.builder

    @cached_property
    def symbols(self) -> list[Symbol]:
        return [self.store.read(tensor) for tensor in self.tensors]

    @cached_property
    def call(self) -> Call:
        positions = iter(range(len(self.tensors)))
        args, kwargs = map_arguments(
            lambda arg: Operand(next(positions)) if isinstance(arg, torch.Tensor) else arg,
            (self.args, self.kwargs),
        )
        return Call(self.func, args, kwargs, autocast_state())

    @cached_property
    def outcome(self) -> Outcome:
        return probe(self.call, self.symbols)

    @property
    def like(self) -> torch.Tensor:
        """The first result, for a blank lane. Use it with torch functions disabled."""
        return self.outcome.results[0]

    @staticmethod
    def form_of(like: torch.Tensor) -> tuple[torch.dtype, torch.device]:
        with no_torch_function():
            return like.dtype, like.device

    @staticmethod
    def shape_of(like: torch.Tensor) -> tuple[int, ...]:
        with no_torch_function():
            return tuple(like.shape)

    @property
    def dims(self) -> tuple[Dim, ...]:
        return union(symbol.dims for symbol in self.symbols)

    @property
    def tracks_grad(self) -> bool:
        return torch.is_grad_enabled() and any(symbol.requires_grad for symbol in self.symbols)

    def node(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> Node:
        """An operand, cut off from autograd if that is off."""
        symbol = self.store.read(tensor)
        node = self.builder.detach(symbol.node) if self._detaches(symbol) else symbol.node
        return self.builder.cast(node, dtype) if dtype else node

    def _detaches(self, symbol: Symbol) -> bool:
        # A graph may be run again on tensors that require grad where those traced did not.
        matters = symbol.requires_grad or self.store.began_with_grad
        return not torch.is_grad_enabled() and matters and is_inexact(symbol.dtype)

    def symbol(
        self, node: Node, like: torch.Tensor | None = None, dims: Sequence[Dim] | None = None
    ) -> Symbol:
        kind, strides = type_of(node), None
        if like is not None:
            with no_torch_function():
                strides = like.stride() if like.shape == kind.shape else None
        requires_grad = self.tracks_grad and is_inexact(kind.dtype)
        return self.store.symbol(node, self.dims if dims is None else dims, requires_grad, strides)

    def fresh(
        self, node: Node, like: torch.Tensor | None = None, dims: Sequence[Dim] | None = None
    ) -> Any:
        return self.store.fresh(self.symbol(node, like, dims))

    def view(
        self,
        base: torch.Tensor,
        step: Step,
        strides: Sequence[int] | None,
        dims: Sequence[Dim] | None = None,
    ) -> Any:
        symbol = self.store.read(base)
        steps = [Detached(), step] if self._detaches(symbol) else [step]
        node = symbol.node
        for part in steps:
            node = part.apply(self.builder, node)
        requires_grad = symbol.requires_grad and not any(isinstance(s, Detached) for s in steps)
        made = self.store.symbol(node, self.dims if dims is None else dims, requires_grad, strides)
        return self.store.view(base, steps, made)


def on_device(builder: Builder, node: Node, device: torch.device, depth: int = 0) -> Node:
    """The node's values on a device. What the graph computes from nothing is computed there."""
    kind = type_of(node)
    if kind.device == device:
        return node
    there = type(kind)(kind.dims, kind.shape, kind.dtype, device)
    if depth < _DEEPEST_REMADE and _comes_from_nothing(node, depth):
        args = [on_device(builder, arg, device, depth + 1) for arg in node.args]
        return builder.add(node.op, args, there, **node.params)
    return builder.call(Call(torch.Tensor.to, (FIRST, device)), [node], there)


_DEEPEST_REMADE = 8


def _comes_from_nothing(node: Node, depth: int) -> bool:
    if node.op not in POINTWISE and node.op not in ("constant", "arange", "cast", "move"):
        return False
    return depth < _DEEPEST_REMADE and all(_comes_from_nothing(x, depth + 1) for x in node.args)
