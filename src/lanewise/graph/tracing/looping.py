"""Records a ``while``. The body is traced again until it is known what the loop must carry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lanewise.control.merge import UNSET, Like
from lanewise.core.dispatch import entering
from lanewise.core.errors import Untraceable
from lanewise.core.scope import current_scope
from lanewise.core.trees import map_leaves
from lanewise.graph.build import param, type_of, union
from lanewise.graph.ir import Node, Type
from lanewise.graph.tracing.branching import joined_strides, merged, outlives, symbol_as
from lanewise.graph.tracing.store import Store
from lanewise.graph.tracing.symbols import Block, Symbol, TracedCell

MAX_PASSES = 12


def record_loop(
    store: Store, test: Callable[[list], Any], body: Callable[[list], list], state: list
) -> list:
    first = state.copy()
    state.clear()
    loop = _Loop(store, first)
    for _ in range(MAX_PASSES):
        if (last := loop.attempt(test, body)) is not None:
            return last
    raise Untraceable(
        f"what a loop carries has not settled after {MAX_PASSES} traces of its body; give its "
        "variables their final types and dims before the loop"
    )


class _Carried(NamedTuple):
    first: Any  # the option that the loop starts with
    model: Any  # a tensor of its type
    held: Any  # the tensor that stands for it in one block


class _Loop:
    """``_known`` is the state as far as it is known: constants and tensors that never change, and
    a model for each of the others. ``_cells`` has one for each outer cell that the body writes."""

    def __init__(self, store: Store, first: list) -> None:
        self._store, self._first, self._known = store, first, first
        self._first_cell = store.cells_made + 1
        self._models: dict[int, Any] = {}
        self._cells: dict[TracedCell, Symbol] = {}
        self._stale: dict[TracedCell, None] = {}
        self._lanes: tuple = ()
        self._device = store.device
        self._is_settled = False

    def attempt(self, test: Callable[[list], Any], body: Callable[[list], list]) -> list | None:
        store = self._store
        source, testing = store.builder.source, store.new_block(())
        with store.inside(testing):
            state, _ = self._enter(self._as_param)
            start, writes = store.cells_made, store.writes_made
            going = self._guarded(test, state)
            if going is False:
                return self._first
            going = symbol_as(store, going, Type((), (), torch.bool, self._device))
            if any(cell.serial <= start for cell in store.written_since(writes)):
                raise Untraceable("the test of a loop writes to a tensor; do that in the body")
        self._is_settled = set(going.dims) <= set(self._lanes) or not (self._models or self._cells)
        self._lanes = union([self._lanes, going.dims])
        stepping = store.new_block(going.dims)
        with store.inside(stepping), entering(mapped=current_scope().mapped.union(stepping.dims)):
            state, carried = self._enter(self._as_param)
            start, unions = store.cells_made, len(store.joined_aliases)
            before = {cell: cell.value for cell in self._cells}
            following = self._guarded(body, map_leaves(lambda leaf: leaf, state))
            results = self._compare(state, following, carried)
        results += self._compare_cells(stepping, before)
        has_written = any(cell.serial <= start for cell in stepping.written)
        if has_written and any(serial <= start for serial in store.joined_aliases[unions:]):
            self._is_settled = False
        if not self._is_settled:
            return None
        store.builder.source = source
        return self._finish(testing, going, stepping, results, carried)

    @staticmethod
    def _guarded(code: Callable[[list], Any], state: list) -> Any:
        try:
            return code(state)
        except Warning:
            raise
        except Exception as error:
            # No lane might have got this far, so the user's handlers must not see it.
            raise Untraceable(f"a loop raises {type(error).__name__}: {error}") from error

    def _as_param(self, model: Symbol) -> Symbol:
        kind = replace(type_of(model.node), dims=union([model.dims, self._lanes]))
        self._store.builder.params.append(node := param(kind))
        return self._store.symbol(node, (), model.requires_grad, model.strides)

    def _enter(self, make: Callable[[Symbol], Symbol]) -> tuple[list, list[_Carried]]:
        """The state with ``make(model)`` for each value that changes; sets the cells likewise."""
        store, carried = self._store, []

        def join(options: Sequence[Any], like: Like) -> torch.Tensor:
            first, model = options
            if id(model) not in self._models:
                return first if model is UNSET else model
            held = store.fresh(make(model._value))
            store.entangle(held._cell, model._cell)
            carried.append(_Carried(first, model, held))
            return held

        state = merged([self._first, self._known], join)
        for cell, model in self._cells.items():
            store.put(cell, replace(make(model), strides=model.strides))
        for cell in self._stale:
            store.put(cell, replace(cell.value, is_stale=True))
        return state, carried

    def _compare(self, state: list, following: list, carried: list[_Carried]) -> list[Node]:
        """Learns from one turn, and gives the next value of each carried tensor."""
        store = self._store
        params = {id(item.held): item.model._value for item in carried}
        results: dict[int, Node] = {}
        models: dict[int, Any] = {}

        def join(options: Sequence[Any], like: Like) -> torch.Tensor:
            now, then = options
            given = [option for option in options if option is not UNSET]
            if all(x is given[0] for x in given) and self._is_invariant(given[0]):
                self._is_settled &= now is not UNSET
                return given[0]
            kind = Type((), tuple(like.shape), like.dtype, like.device or self._device)
            new = symbol_as(store, now if then is UNSET else then, kind)
            old = params.get(id(now)) or self._first_symbol(now, kind)
            dims, strides = union([old.dims, new.dims]), joined_strides(store, given, kind.shape)
            self._is_settled &= (
                id(now) in params
                and id(now) not in results
                and old.dtype == new.dtype
                and strides in (None, old.strides)
                and set(new.dims) <= {*old.dims, *self._lanes}
                and new.requires_grad <= old.requires_grad
            )
            results[id(now)] = new.node
            model = store.symbol(param(kind), dims, old.requires_grad or new.requires_grad, strides)
            tensor = store.fresh(model)
            for option in given:
                if isinstance(option, torch.Tensor):
                    store.entangle(tensor._cell, store.traced(option)._cell)
            models[id(tensor)] = tensor
            return tensor

        known = merged([state, following], join)
        if not self._is_settled or not carried:
            self._known, self._models = known, models
        return [results[id(item.held)] for item in carried] if self._is_settled else []

    def _is_invariant(self, option: Any) -> bool:
        if not outlives(option, self._first_cell):
            return False
        # An index made in the body is visible while the body is open.
        indices = (i for step in getattr(option, "_views", ()) for i in step.index)
        return all(index.block is not self._store.block for index in indices)

    def _first_symbol(self, option: Any, kind: Type) -> Symbol:
        """Only its type matters, so this does not count as reading it."""
        if isinstance(option, torch.Tensor):
            traced = self._store.traced(option)
            return traced._value if traced._views else traced._cell.value
        return self._store.symbol(param(kind))

    def _compare_cells(self, block: Block, before: dict[TracedCell, Symbol]) -> list[Node]:
        for cell, new in block.written.items():
            if cell.serial >= self._first_cell or cell in self._stale:
                continue
            old = before.get(cell)
            if new.is_stale:
                self._stale[cell] = None
                self._cells.pop(cell, None)
            elif old and set(new.dims) <= set(old.dims) and new.requires_grad <= old.requires_grad:
                continue
            else:
                old = old or cell.value
                self._cells[cell] = replace(
                    new,
                    dims=union([old.dims, new.dims]),
                    requires_grad=old.requires_grad or new.requires_grad,
                )
            self._is_settled = False
        return [block.written[cell].node for cell in self._cells]

    def _finish(
        self, testing: Block, going: Symbol, stepping: Block, results: list, carried: list[_Carried]
    ) -> list:
        store = self._store
        firsts = [symbol_as(store, item.first, type_of(item.model._value.node)) for item in carried]
        firsts += [store.content(cell) for cell in self._cells]
        regions = testing.builder.region([going.node]), stepping.builder.region(results)
        nodes = iter(store.builder.while_loop([symbol.node for symbol in firsts], *regions))
        return self._enter(lambda x: store.symbol(next(nodes), (), x.requires_grad, x.strides))[0]
