"""Records ``lw.grad`` and its family: the function as usual, and each pullback as one node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from lanewise.core.errors import Untraceable
from lanewise.core.scope import current_scope
from lanewise.core.trees import map_leaves
from lanewise.graph.build import dims_in, param, type_of, union
from lanewise.graph.calls import reshaping
from lanewise.graph.ir import Node, Region
from lanewise.graph.pullback import Pullback
from lanewise.graph.rewrite.effects import draws
from lanewise.graph.rewrite.pruning import prune
from lanewise.graph.tracing.store import Store
from lanewise.graph.walking import captures, kept, rebuild
from lanewise.transforms.linearization import Function


class TracedLinearization:
    """Stands in for ``transforms.Linearization``."""

    def __init__(self, store: Store, fn: Function, primals: Sequence[torch.Tensor]) -> None:
        self._store, builder = store, store.builder
        self._primals = [store.read(primal) for primal in primals]
        self._grad_enabled = torch.is_grad_enabled()
        # Nodes of their own, since a closure may use the same tensor as a constant.
        marks = [
            builder.move(reshaping(tuple(x.shape)), x.node, shape=tuple(x.shape))
            for x in self._primals
        ]
        inputs = [
            store.fresh(store.symbol(mark, x.dims, True, x.strides))
            for mark, x in zip(marks, self._primals, strict=True)
        ]
        start = len(builder.nodes)
        store.linearizations += 1
        try:
            with torch.enable_grad():
                self.outputs, self.aux = fn(inputs)
        finally:
            store.linearizations -= 1
        results = [store.read(output) for output in self.outputs]
        self._dims = union(x.dims for x in (*self._primals, *results))
        region = prune(Region((), tuple(builder.nodes[start:]), tuple(x.node for x in results)), [])
        if any(map(draws, region.nodes)):
            raise Untraceable(
                "a graph cannot hold the derivative of a function that draws random numbers; "
                "draw them outside it"
            )
        self._constants = [node for node in captures(region) if node not in marks]
        new: dict[Node, Node] = {node: param(type_of(node)) for node in (*marks, *self._constants)}
        params = tuple(new.values())
        self._region = replace(rebuild(region, kept, new), params=params)
        tracked = any(given.first.requires_grad for given in store.inputs)
        self._is_nested = self._grad_enabled and (tracked or store.linearizations > 0)

    def released(self, tree: Any) -> Any:
        def release(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or self._is_nested:
                return leaf
            if not self._grad_enabled:
                return leaf.detach()
            return self._store.fresh(replace(self._store.read(leaf), requires_grad=False))

        return map_leaves(release, tree)

    def pull(
        self,
        cotangents: Sequence[torch.Tensor],
        *,
        retain: bool = True,
        create_graph: bool | None = None,
    ) -> list[torch.Tensor]:
        store = self._store
        store.mark_line()
        seeds = [store.read(cotangent) for cotangent in cotangents]
        if not all(x.is_visible for x in self._primals):
            raise Untraceable("a function from lw.vjp is used outside the branch that made it")
        nodes = [*(x.node for x in self._primals), *self._constants, *(x.node for x in seeds)]
        dims = dims_in(nodes)
        dims = union([dims, dims_in(self._region.results)])
        kinds = [replace(type_of(x.node), dims=dims) for x in self._primals]
        call = Pullback(self._region, len(self._primals))
        made = store.builder.call_for_several(call, nodes, kinds)
        tracks = torch.is_grad_enabled() and create_graph is not False
        if not tracks:
            made = [store.builder.detach(node) for node in made]
        requires_grad = tracks and (self._is_nested or any(x.requires_grad for x in seeds))
        lanes = union([current_scope().lane_dims(), self._dims, *(x.dims for x in seeds)])
        return [store.fresh(store.symbol(node, lanes, requires_grad)) for node in made]

    def transposed(self) -> TracedLinearization:
        seeds = [torch.ones_like(output) for output in self.outputs]
        pull: Callable[[list], tuple] = lambda own: (self.pull(own), None)  # noqa: E731
        return TracedLinearization(self._store, pull, seeds)
