"""The steps from a traced cell to a view of it, and how a write goes back along each."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lanewise.core.dim import Dim
from lanewise.core.errors import Untraceable
from lanewise.core.primitives import pick
from lanewise.core.registry import Op, op_named, op_of
from lanewise.graph.build import Builder, type_of
from lanewise.graph.calls import FIRST, Call
from lanewise.graph.ir import Node
from lanewise.graph.tracing.symbols import Block, Symbol


class Step:
    """``adds`` are the dims that the view has and its base lacks."""

    op: Op = op_named("view")
    adds: tuple[Dim, ...] = ()
    index: Sequence[Symbol] = ()

    def apply(self, builder: Builder, base: Node) -> Node:
        raise NotImplementedError

    def stored(self, block: Block, base: Node, new: Node) -> Node:
        """The base after its view has become ``new``."""
        raise NotImplementedError

    def is_visible(self) -> bool:
        return all(index.is_visible for index in self.index)


def _unwritable(view: str) -> Untraceable:
    return Untraceable(f"a graph cannot hold a write through {view}; compute a new tensor instead")


class Reshaped(Step):
    def __init__(self, shape: Sequence[int]) -> None:
        self._shape = tuple(shape)

    def apply(self, builder: Builder, base: Node) -> Node:
        return builder.reshape(base, self._shape)

    def stored(self, block: Block, base: Node, new: Node) -> Node:
        return block.builder.reshape(new, type_of(base).shape)


class Moved(Step):
    def __init__(self, call: Call, shape: Sequence[int]) -> None:
        self._call, self._shape = call, tuple(shape)

    def apply(self, builder: Builder, base: Node) -> Node:
        return builder.move(self._call, base, shape=self._shape)

    def stored(self, block: Block, base: Node, new: Node) -> Node:
        if self._call.name in ("expand", "broadcast_to", "unfold"):
            raise _unwritable(f"{self._call.name}, whose elements overlap")
        return block.builder.update(base, new, [self._call])


class Detached(Step):
    def apply(self, builder: Builder, base: Node) -> Node:
        return builder.detach(base)

    def stored(self, block: Block, base: Node, new: Node) -> Node:
        return new


class Picked(Step):
    op = op_of(pick)

    def __init__(self, index: Sequence[Symbol], adds: tuple[Dim, ...]) -> None:
        self.index, self.adds = index, adds

    def apply(self, builder: Builder, base: Node) -> Node:
        return builder.take(base, *(index.node for index in self.index))

    def stored(self, block: Block, base: Node, new: Node) -> Node:
        return block.builder.put(base, new, *(index.node for index in self.index))


class Bound(Step):
    def __init__(self, axes: Sequence[int], dims: tuple[Dim, ...], adds: tuple[Dim, ...]) -> None:
        self._axes, self._dims, self.adds = tuple(axes), dims, adds

    def apply(self, builder: Builder, base: Node) -> Node:
        return builder.bind(base, self._axes, self._dims)

    def stored(self, block: Block, base: Node, new: Node) -> Node:
        if len(self.adds) < len(self._dims):
            raise _unwritable("a diagonal of dims")
        if not set(block.dims).isdisjoint(self._dims):
            raise Untraceable(
                "a branch or loop writes to a tensor that was mapped or indexed by dims outside "
                "it; clone the tensor first"
            )
        ordered, front = block.builder.order(new, self._dims), tuple(range(len(self._dims)))
        if self._axes == front:
            return ordered
        call = Call(torch.movedim, (FIRST, front, self._axes))
        return block.builder.move(call, ordered, shape=type_of(base).shape)


class Ordered(Step):
    def __init__(self, dims: tuple[Dim, ...]) -> None:
        self._dims = dims

    def apply(self, builder: Builder, base: Node) -> Node:
        return builder.order(base, self._dims)

    def stored(self, block: Block, base: Node, new: Node) -> Node:
        return block.builder.bind(new, range(len(self._dims)), self._dims)
