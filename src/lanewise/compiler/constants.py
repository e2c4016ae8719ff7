"""Turns constants that change from trace to trace into params, so that kernels can be kept."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from lanewise.graph.build import param, type_of
from lanewise.graph.ir import Node, Region
from lanewise.graph.pointwise import POINTWISE
from lanewise.graph.walking import rebuild

_DTYPES = (torch.int32, torch.int64, torch.float32, torch.float64)


class ChangingConstants:
    """Compares the traces of one function, and remembers each place where they have differed."""

    def __init__(self) -> None:
        self._values: list[str] = []
        self._places: set[int] = set()

    def lifted(self, region: Region) -> tuple[Region, list[Any]]:
        """The region with further params, and their values."""
        constants = _liftable(region)
        values = [repr(node.params["value"]) for node in constants]
        if len(values) != len(self._values):
            self._places = set()
        else:
            self._places.update(k for k, value in enumerate(values) if value != self._values[k])
        self._values = values
        params = {constants[k]: param(type_of(constants[k])) for k in sorted(self._places)}
        if not params:
            return region, []

        def rule(node: Node, nodes: list[Node]) -> Node:
            if node not in params:
                nodes.append(node)
            return params.get(node, node)

        region = replace(rebuild(region, rule, {}), params=(*region.params, *params.values()))
        return region, [_rounded(node) for node in params]


def _liftable(region: Region) -> list[Node]:
    settings: set[Node] = set()
    for node in region.walk():
        if node.op in POINTWISE:
            settings.update(node.args[len(node.args) - POINTWISE[node.op].settings :])
    scalars = (node for node in region.walk() if node.op == "constant" and not type_of(node).shape)
    return [node for node in scalars if type_of(node).dtype in _DTYPES and node not in settings]


def _rounded(node: Node) -> Any:
    return torch.tensor(node.params["value"], dtype=type_of(node).dtype, device="cpu").item()
