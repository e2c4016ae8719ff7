"""The arguments of a call, taken apart for a trace or for the key that finds one."""

from typing import Any

import torch

from lanewise.control.numbers import Number
from lanewise.core.tensor import Tensor
from lanewise.core.trees import check_depth, take_apart

_all_leaves = frozenset({torch.Tensor, torch.nn.Parameter, Tensor, Number, int, float}).issuperset


class Arguments:
    """The leaves of a call's arguments. ``form`` is equal for calls with the same containers."""

    __slots__ = ("form", "leaves", "tree")

    def __init__(self, args: tuple, kwargs: dict[str, Any]) -> None:
        self.tree = args, kwargs
        self.leaves: list[Any] = []
        if not kwargs and _all_leaves(map(type, args)):
            self.form: Any = len(args)
            self.leaves += args
            return
        self.form = self._flattened(args, 0), self._flattened(kwargs, 0) if kwargs else None

    def _flattened(self, tree: Any, depth: int) -> Any:
        if isinstance(tree, torch.Tensor) or (parts := take_apart(tree)) is None:
            self.leaves.append(tree)
            return None
        check_depth(depth)
        children = [self._flattened(child, depth + 1) for child in parts.children]
        return type(tree), tuple(parts.keys) if type(tree) is not tuple else None, *children
