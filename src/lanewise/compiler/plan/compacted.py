"""Runs a branch or loop that no kernel can hold, as a plan of its own on only its live lanes."""

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from lanewise.compiler.plan.cut import Cut
from lanewise.compiler.plan.steps import LaneFailed, Live, Signature, Step, Values, actual, fetch
from lanewise.control.compaction import rows_where
from lanewise.core.batched import Batched
from lanewise.core.cotangents import keep_zeros_zero
from lanewise.core.dim import Dim
from lanewise.graph.build import dims_of, shape_of, type_of
from lanewise.graph.flatten import Flattener, body_then_test
from lanewise.graph.ir import Node, Region
from lanewise.graph.walking import test_of

if TYPE_CHECKING:
    from lanewise.compiler.plan.sequence import Plan

Planner = Callable[[Region, Signature], "Plan"]

# Some lanes, by their rows in the grid of the test's dims, and their values of each result.
Piece = tuple[torch.Tensor, Sequence[torch.Tensor]]

# Past this many pieces, one scatter of them all is quicker than one of each.
_FEW_PIECES = 16

# Below this many elements of state, copying every lane is quicker than finding which must move.
_WORTH_FILLING = 1 << 16


class _Part(NamedTuple):
    """A planned region, and the nodes whose values follow its own params."""

    plan: "Plan"
    taken: list[Node]


class _Compacted(Step):
    kind = "compacted"

    def __init__(self, cut: Cut, node: Node, planner: Planner) -> None:
        self.nodes, self.reads = [node], cut.survey.inputs[node]
        self.reason = cut.obstacles[node].reason
        self._cut, self._node, self._planner = cut, node, planner
        self._hidden = dims_of(test_of(node))
        self._flattener = Flattener(self._hidden, prod(dim.size for dim in self._hidden))
        self._results = cut.survey.results(node)
        self._parts: list[_Part] = []

    @property
    def steps(self) -> list[Step]:
        return [step for part in self._parts for step in part.plan.steps]

    def _plan(self, region: Region, likes: Sequence[Node | None]) -> _Part:
        """Each result is laid out like one of these nodes, or is a test of each live lane."""
        cut, flattener = self._cut, self._flattener
        closed, taken = flattener.close(region)
        inputs = list(enumerate((*region.params, *taken)))
        signature = Signature(
            [position for position, node in inputs if node in cut.active],
            [position for position, like in enumerate(likes) if like in cut.active],
            [position for position, node in inputs if node in cut.numbers],
            [flattener.dims(dims_of(like) if like else self._hidden) for like in likes],
            [*cut.survey.varying, flattener.flat],
        )
        self._parts.append(_Part(self._planner(closed, signature), taken))
        return self._parts[-1]

    def _varies(self, node: Node) -> bool:
        return not self._flattener.hidden.isdisjoint(dims_of(node))

    def _others(self, node: Node) -> tuple[Dim, ...]:
        return tuple(dim for dim in dims_of(node) if dim not in self._flattener.hidden)

    def _enter(
        self, node: Node, like: Node, values: Values, live: Live, rows: torch.Tensor | None
    ) -> Any:
        """The value of a node in these rows or in all, laid out as a flattened ``like`` is."""
        if node in self._cut.numbers and like is node:
            return values[node]
        if node in values:
            value = fetch(values, node, self._cut.layout(node), live)
        else:
            (dim,) = dims = actual(dims_of(node), live)
            value = Batched(torch.arange(dim.size, device=type_of(node).device), dims)
        hidden = self._hidden if self._varies(like) else ()
        data = value.expanded(actual((*hidden, *self._others(like)), live))
        if not hidden:
            return data
        if rows is None:
            return data.flatten(0, len(hidden) - 1)
        if data.requires_grad:
            keep_zeros_zero(data)
        if len(hidden) == 1:
            return data.index_select(0, rows.to(data.device))
        return data[_unravelled(rows.to(data.device), data.shape[: len(hidden)])]

    def _narrowed(self, live: Live, count: int) -> Live:
        return {**live, self._flattener.flat: Dim("live", count)}

    def _join(self, pieces: list[Piece], values: Values, live: Live) -> None:
        """Puts each lane's results back in its place."""
        hidden = actual(self._hidden, live)
        sizes = [dim.size for dim in hidden]
        if len(pieces) > _FEW_PIECES or any(x.requires_grad for _, xs in pieces for x in xs):
            columns = zip(*(parts for _, parts in pieces), strict=True)
            pieces = [(torch.cat([rows for rows, _ in pieces]), [torch.cat(c) for c in columns])]
        for position, node in enumerate(self._results):
            kind, others = type_of(node), actual(self._others(node), live)
            shape = (prod(sizes), *(dim.size for dim in others), *shape_of(node))
            joined = torch.empty(shape, dtype=kind.dtype, device=kind.device)
            for rows, parts in pieces:
                joined.index_copy_(0, rows.to(kind.device), parts[position])
            if not pieces and node in self._cut.active:
                joined = joined + self._nothing(values).to(joined)
            whole = Batched(joined.view(*sizes, *shape[1:]), (*hidden, *others))
            values[node] = whole.expanded(actual(dims_of(node), live))

    def _nothing(self, values: Values) -> torch.Tensor:
        """A zero that ties an empty result to the inputs, so that it can be differentiated."""
        inputs = [values[node] for node in self.reads if node in self._cut.active]
        return torch.stack([x[None][:0].sum().cpu() for x in inputs]).sum()


def _unravelled(rows: torch.Tensor, sizes: Sequence[int]) -> tuple[torch.Tensor, ...]:
    return tuple(rows // prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))


class Branch(_Compacted):
    def __init__(self, cut: Cut, node: Node, planner: Planner) -> None:
        super().__init__(cut, node, planner)
        for region in node.regions:
            wanted = tuple(region.results[result.params["position"]] for result in self._results)
            self._plan(Region((), region.nodes, wanted), self._results)

    def __call__(self, values: Values, live: Live) -> None:
        index = self._node.args[0]
        choice = torch.as_tensor(self._enter(index, index, values, live, None)).reshape(-1).long()
        branches = len(self._parts)
        # Indices out of range are counted in two further bins, to wait for a device only once.
        bins = choice.clamp(-1, branches) + 1
        tally = bins.new_zeros(branches + 2).index_add_(0, bins, torch.ones_like(bins))
        below, *counts, above = tally.tolist()
        if below or above:
            raise LaneFailed
        if not self._hidden:
            plan, taken = self._parts[counts.index(1)]
            results = plan.run([self._enter(n, n, values, live, None) for n in taken], live)
            values.update(zip(self._results, results, strict=True))
            return
        pieces: list[Piece] = []
        groups = choice.argsort(stable=True).split(counts)
        for (plan, taken), rows, count in zip(self._parts, groups, counts, strict=True):
            if count:
                chosen = None if count == len(choice) else rows
                inputs = [self._enter(node, node, values, live, chosen) for node in taken]
                pieces.append((rows, plan.run(inputs, self._narrowed(live, count))))
        self._join(pieces, values, live)


class Loop(_Compacted):
    """Drops lanes as they finish. Its ``held`` values are the state, then what the turns take."""

    def __init__(self, cut: Cut, node: Node, planner: Planner) -> None:
        super().__init__(cut, node, planner)
        test, body = node.regions
        self._state = body.params
        self._first = self._plan(test, [None])
        self._turn = self._plan(body_then_test(node), [None, *body.params])
        self._slots = [result.params["position"] for result in self._results]
        held = (*body.params, *self._turn.taken)
        self._moving = [
            slot
            for slot, (node, is_read) in enumerate(zip(held, self._turn.plan.reads, strict=True))
            if is_read and self._varies(node)
        ]
        self._is_plain = not any(node in cut.active for node in held)

    def __call__(self, values: Values, live: Live) -> None:
        def entered(nodes: Sequence[Node], likes: Sequence[Node]) -> list[Any]:
            pairs = zip(nodes, likes, strict=True)
            return [self._enter(node, like, values, live, None) for node, like in pairs]

        count = prod(dim.size for dim in actual(self._hidden, live))
        if not count:
            self._join([], values, live)
            return
        state, first, turn = entered(self._node.args, self._state), self._first, self._turn
        inputs = [*state, *entered(first.taken, first.taken)]
        (going,) = first.plan.run(inputs, self._narrowed(live, count))
        state += entered(turn.taken, turn.taken)
        del inputs
        if self._hidden:
            self._join(self._diverge(going, state, live), values, live)
            return
        while going:
            going, *state[: len(self._state)] = turn.plan.run(state, live)
        for node, slot in zip(self._results, self._slots, strict=True):
            last = Batched(state[slot], actual(dims_of(self._state[slot]), live))
            values[node] = last.expanded(actual(dims_of(node), live))

    def _diverge(self, going: torch.Tensor, held: list[Any], outer: Live) -> list[Piece]:
        plan, slots, count = self._turn.plan, len(self._state), len(going)
        rows = torch.arange(count, device=going.device)
        live = self._narrowed(outer, count)
        owned = [False] * len(held)  # whether nothing outside this loop can see a value
        pieces: list[Piece] = []
        while True:
            staying = int(going.count_nonzero())
            if staying < count:
                leaving = rows_where(~going, count - staying)
                pieces.append((rows[leaving], self._finished(held, leaving, outer)))
                if not staying:
                    return pieces
                rows = self._compact(held, owned, rows, going, leaving)
                count, live = staying, self._narrowed(outer, staying)
            going, *held[:slots] = plan.run(held, live)
            owned[:slots] = plan.is_fresh[1:]

    def _finished(self, held: list[Any], leaving: torch.Tensor, live: Live) -> list[torch.Tensor]:
        found = []
        for node, slot in zip(self._results, self._slots, strict=True):
            data, param = held[slot], self._state[slot]
            if self._varies(param):
                data = _select(data, leaving)
            else:
                data = data.expand(len(leaving), *data.shape)
            if others := actual(self._others(node), live):
                flat = Dim("done", len(leaving))
                own = actual(self._others(param), live)
                data = Batched(data, (flat, *own)).expanded((flat, *others))
            found.append(data)
        return found

    def _compact(
        self,
        held: list[Any],
        owned: list[bool],
        rows: torch.Tensor,
        going: torch.Tensor,
        leaving: torch.Tensor,
    ) -> torch.Tensor:
        """Keeps the lanes that go on, and gives their rows."""
        count = len(going) - len(leaving)
        size = sum(held[slot].numel() for slot in self._moving if owned[slot])
        if not (self._is_plain and going.is_cpu and size > _WORTH_FILLING):
            kept = rows_where(going, count)
            for slot in self._moving:
                held[slot], owned[slot] = _select(held[slot], kept), True
            return rows[kept]
        # The last lanes fill the gaps, so the cost goes by the lanes that leave.
        last = going[count:].nonzero()[:, 0] + count
        gaps = leaving[: len(last)]
        for slot in self._moving:
            data = held[slot] if owned[slot] else held[slot].clone()
            held[slot], owned[slot] = data.index_copy_(0, gaps, _select(data, last))[:count], True
        return rows.index_copy_(0, gaps, rows[last])[:count]


def _select(data: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if data.requires_grad:
        keep_zeros_zero(data)
    return data.index_select(0, rows.to(data.device))
