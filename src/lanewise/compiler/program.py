"""One trace of a compiled function, planned, and how a call runs it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from lanewise.compiler.constants import ChangingConstants
from lanewise.compiler.plan import plan
from lanewise.core.batched import Batched
from lanewise.core.dim import Dim
from lanewise.core.reading import tensor_of, value_of
from lanewise.core.scope import ROOT, current_scope, outside_any_scope
from lanewise.core.switches import autocast_state
from lanewise.core.tensor import Tensor
from lanewise.core.torch_private import count_function_modes
from lanewise.graph.build import type_of
from lanewise.graph.calls import autocasting
from lanewise.graph.ir import Node, Region
from lanewise.graph.pullback import Pullback
from lanewise.graph.rewrite import Rule, optimize
from lanewise.graph.rewrite.effects import draws
from lanewise.graph.tracing import Recording
from lanewise.graph.walking import kept, rebuild

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class Unsuited(Exception):
    """The inputs are of a kind that the plan was not made for."""


class Program:
    """``numbers`` are the positions of the params that are passed as Python numbers."""

    def __init__(
        self,
        recording: Recording,
        numbers: Collection[int],
        rules: Sequence[Rule],
        changing: ChangingConstants,
        compiler: Compiler,
    ) -> None:
        self.recording = recording
        region, self._constants = changing.lifted(recording.region)
        region, self.applied = optimize(_with_compiled_pullbacks(region, compiler), rules)
        self.region, count = region, len(recording.region.params)
        self.draws = any(map(draws, region.nodes))
        self._dims = [type_of(node).dims for node in region.results]
        self._is_plain = not recording.stand_ins and not any(
            type_of(node).dims for node in (*region.params, *region.results)
        )
        self._autocasts = bool(autocast_state())
        self._tracks = recording.differentiated if torch.is_grad_enabled() else []
        self.plan = _outside(
            lambda: plan(
                region,
                differentiated=self._tracks,
                numbers=[*numbers, *range(count, len(region.params))],
                varying=recording.stand_ins,
            )
        )
        self._is_apart = self.plan.has_own_results
        self._is_simple = (
            self._is_plain and self._is_apart and not (self._autocasts or recording.written)
        )

    def __call__(self, leaves: list[Any], captured: list[torch.Tensor]) -> Any:
        recording, scope = self.recording, current_scope()
        inputs = recording.given(leaves) + captured
        if self._is_simple and scope is ROOT and not count_function_modes():
            if Tensor not in map(type, inputs):
                return recording.rebuilt(self.plan.run(inputs + self._constants, {}))
        data = [value_of(x).data if type(x) is Tensor else x for x in inputs]
        live = {}
        if not self._is_plain:
            live = dict(zip(recording.stand_ins, scope.lane_dims(), strict=True))
        if scope is ROOT and not self._autocasts and not count_function_modes():
            results = self._run(data, live)
        else:
            results = _outside(lambda: self._run(data, live))
        if scope.catching or not self._is_plain:
            results = [
                tensor_of(Batched(x, tuple(live.get(dim, dim) for dim in dims)))
                for x, dims in zip(results, self._dims, strict=True)
            ]
        return recording.delivered(inputs, results)

    def _run(self, data: list[Any], live: dict[Dim, Dim]) -> list[torch.Tensor]:
        written = self.recording.written
        for position in written:
            memory = _memory_of(data[position])
            if sum(torch.is_tensor(x) and _memory_of(x) == memory for x in data) > 1 and memory:
                raise Unsuited("it writes to a tensor that shares memory with another; clone one")
            if self._tracks:  # autograd may need what is about to be overwritten
                data[position] = data[position].clone()
        results = self.plan.run(data + self._constants, live)
        return results if self._is_apart else self._apart(results, data)

    def _apart(self, results: list[torch.Tensor], inputs: list[Any]) -> list[torch.Tensor]:
        """Equal values are one node in a graph, but each result needs memory of its own."""
        taken = {_memory_of(x) for x in inputs if torch.is_tensor(x)}
        views = () if self.recording.written else self.recording.views_of_params
        for position, result in enumerate(results):
            if position not in views and (_memory_of(result) in taken or 0 in result.stride()):
                results[position] = result.clone()
            taken.add(_memory_of(result))
        return results


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _outside(run: Callable[[], Any]) -> Any:
    """A plan has its own dims, devices and casts, so no ambient state may add to them."""
    with outside_any_scope(), autocasting(()):
        return run()


def _with_compiled_pullbacks(region: Region, compiler: Compiler) -> Region:
    def rule(node: Node, nodes: list[Node]) -> Node:
        if isinstance(call := node.params.get("call"), Pullback):
            faster = Pullback(call.region, call.count, compiler(call.forward))
            node = replace(node, params={**node.params, "call": faster})
        return kept(node, nodes)

    has_any = any(isinstance(node.params.get("call"), Pullback) for node in region.walk())
    return rebuild(region, rule, {}) if has_any else region
