"""Records a ``switch``: each branch once, and a result for each value or cell that differs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from lanewise.control.merge import UNSET, Like, Mismatch, merge
from lanewise.core.dispatch import entering
from lanewise.core.errors import Untraceable
from lanewise.core.scope import current_scope
from lanewise.core.strides import Strides, common_strides
from lanewise.graph.build import param, union
from lanewise.graph.ir import Node, Type
from lanewise.graph.tracing.ragged import Path, Ragged
from lanewise.graph.tracing.site import on_device
from lanewise.graph.tracing.store import Store, is_traced
from lanewise.graph.tracing.symbols import Block, Symbol, TracedCell
from lanewise.ops.promotion import python_type_of


def symbol_as(store: Store, option: Any, kind: Type) -> Symbol:
    """One of the options of a join, as a value of the joined type."""
    builder = store.builder
    if not isinstance(option, torch.Tensor):
        value = python_type_of(kind.dtype)(0 if option is UNSET else option)
        return store.symbol(builder.constant(value, kind.dtype, kind.device, kind.shape))
    symbol = store.read(option)
    node = on_device(builder, builder.cast(symbol.node, kind.dtype), kind.device)
    return store.symbol(node, symbol.dims, symbol.requires_grad, symbol.strides)


def joined_strides(store: Store, options: Sequence[Any], shape: tuple[int, ...]) -> Strides | None:
    """Only their layouts matter, so this does not count as reading the options."""
    if not shape or any(x.shape != shape for x in options):
        return None
    return common_strides(shape, [store.traced(x)._value.strides for x in options])


def outlives(option: Any, first_cell: int) -> bool:
    """Whether this is a tensor that means the same outside a closed block as it did inside."""
    if not is_traced(option):
        return isinstance(option, torch.Tensor)
    return option._cell.serial < first_cell and all(step.is_visible() for step in option._views)


def merged(options: Sequence[Any], join: Any, join_ragged: Any = None) -> Any:
    try:
        return merge(options, join, join_ragged)
    except Mismatch as mismatch:
        # Lanes might have agreed on one path, so the user's handlers must not see this.
        raise Untraceable(str(mismatch)) from mismatch


def record_switch(store: Store, index: torch.Tensor, branches: Sequence[Callable[[], Any]]) -> Any:
    choice = store.read(index)
    if choice.node.op == "constant":
        return branches[int(choice.node.params["value"])]()
    return _Switch(store, choice, branches).result()


class _Switch:
    def __init__(self, store: Store, choice: Symbol, branches: Sequence[Callable[[], Any]]) -> None:
        self._store, self._choice = store, choice
        self._first_cell = store.cells_made + 1
        self._blocks = [store.new_block(choice.dims) for _ in branches]
        self._trees = [UNSET] * len(branches)
        self._errors: list[Exception] = []
        self._joins: list[tuple[Any, Sequence[Any]]] = []
        # A bool index reads as if/else, so the true branch goes first.
        for k in sorted(range(len(branches)), reverse=choice.dtype == torch.bool):
            self._trees[k] = self._record(self._blocks[k], branches[k])

    def _record(self, block: Block, branch: Callable[[], Any]) -> Any:
        with self._store.inside(block), entering(mapped=current_scope().mapped.union(block.dims)):
            take_back = self._store.checkpoint()
            try:
                return branch()
            except Warning:
                raise
            except Exception as error:
                take_back()
                block.builder.fail(without_frames(error))
                self._errors.append(error)
                return UNSET

    def _join(self, options: Sequence[Any], like: Like) -> torch.Tensor:
        given = [option for option in options if option is not UNSET]
        if all(x is given[0] for x in given) and outlives(given[0], self._first_cell):
            return given[0]
        kind = Type((), tuple(like.shape), like.dtype, like.device or self._choice.device)
        strides = joined_strides(self._store, given, kind.shape)
        joined = self._store.fresh(self._store.symbol(param(kind), strides=strides))
        self._joins.append((joined, options))
        return joined

    def _join_ragged(self, options: Sequence[torch.Tensor]) -> Ragged:
        shapes: dict[Path, Any] = {
            frozenset({(self, k)}): tuple(x.shape) for k, x in enumerate(options)
        }
        largest = torch.Size(map(max, zip(*shapes.values(), strict=True)))
        joined = self._join(options, Like(largest, options[0].dtype, options[0].device))
        return Ragged(self._store, joined, shapes)

    def result(self) -> Any:
        store, blocks = self._store, self._blocks
        join_ragged = None if self._choice.dims else self._join_ragged
        source, tree = store.builder.source, merged(self._trees, self._join, join_ragged)
        written = {c: None for b in blocks for c in b.written if c.serial < self._first_cell}
        stale = [c for c in written if any(b.written.get(c, c.value).is_stale for b in blocks)]
        cells = [cell for cell in written if cell not in stale]
        rows = [self._results_of(k, cells) for k in range(len(blocks))]
        regions = [
            b.builder.region([s.node for s in row]) for b, row in zip(blocks, rows, strict=True)
        ]
        store.builder.source = source
        nodes = store.builder.switch(self._choice.node, regions)
        symbols = [self._symbol(node, column) for node, *column in zip(nodes, *rows, strict=True)]
        for (joined, options), symbol in zip(self._joins, symbols, strict=False):
            joined._cell.value = joined._value = replace(symbol, strides=joined._value.strides)
            joined._show_requires_grad()
            for option in options:
                if isinstance(option, torch.Tensor):
                    store.entangle(joined._cell, store.traced(option)._cell)
        for cell, symbol in zip(cells, symbols[len(self._joins) :], strict=True):
            store.put(cell, replace(symbol, strides=cell.value.strides, dims=self._dims_of(cell)))
        for cell in stale:
            store.put(cell, replace(cell.value, is_stale=True))
        if len(self._errors) == len(blocks):
            raise self._errors[0]
        return tree

    def _results_of(self, branch: int, cells: list[TracedCell]) -> list[Symbol]:
        store = self._store
        with store.inside(self._blocks[branch]):
            joined = [symbol_as(store, x[branch], j._value.node.type) for j, x in self._joins]
            return joined + [store.content(cell) for cell in cells]

    def _dims_of(self, cell: TracedCell) -> tuple:
        return union(block.written.get(cell, cell.value).dims for block in self._blocks)

    def _symbol(self, node: Node, column: Sequence[Symbol]) -> Symbol:
        dims = union([self._choice.dims, *(symbol.dims for symbol in column)])
        return self._store.symbol(node, dims, any(symbol.requires_grad for symbol in column))


def without_frames(error: Exception) -> Exception:
    """The graph would otherwise keep every variable of the trace alive."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)
