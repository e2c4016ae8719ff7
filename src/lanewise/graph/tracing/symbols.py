"""What a traced tensor holds in place of values."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from lanewise.core.cell import Cell
from lanewise.core.dim import Dim
from lanewise.core.scope import Scope
from lanewise.graph.build import Builder, type_of
from lanewise.graph.ir import Node


class Block:
    """A region that is being recorded. Its lanes have parted from others along ``dims``."""

    def __init__(self, dims: tuple[Dim, ...], depth: int, first_cell: int) -> None:
        self.builder = Builder()
        self.dims, self.depth = dims, depth
        self.first_cell = first_cell  # cells with lower serials were made outside
        self.is_open = False
        self.dropped: set[Node] = set()
        self.written: dict[TracedCell, Symbol] = {}  # what it left in cells, once it is closed


@dataclass(frozen=True, eq=False, slots=True)
class Symbol:
    """``dims`` are those that the eager tensor would have; its node may vary along fewer."""

    node: Node
    dims: tuple[Dim, ...]
    strides: tuple[int, ...]
    requires_grad: bool
    block: Block
    is_stale: bool = False  # in some lanes, a write to another cell should have changed it
    source: Symbol | None = None  # for a view, the contents of the cell that it was made from

    @property
    def shape(self) -> torch.Size:
        return torch.Size(type_of(self.node).shape)

    @property
    def ndim(self) -> int:
        return len(type_of(self.node).shape)

    @property
    def dtype(self) -> torch.dtype:
        return type_of(self.node).dtype

    @property
    def device(self) -> torch.device:
        return type_of(self.node).device

    @property
    def is_visible(self) -> bool:
        return self.block.is_open and self.node not in self.block.dropped


class TracedCell(Cell):
    """``aliases`` is one list for all the cells that may be the same memory in some lanes."""

    def __init__(self, value: Symbol, scope: Scope | None, serial: int) -> None:
        super().__init__(value, scope)
        self.block, self.serial = value.block, serial
        self.aliases: list[TracedCell] = [self]

    def may_be(self, other: object) -> bool:
        if isinstance(other, TracedCell):
            return other is not self and other.aliases is self.aliases
        return len(self.aliases) > 1
