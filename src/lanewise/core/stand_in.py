"""Objects that are not tensors but may be passed to torch calls: dims and lane numbers."""

from collections.abc import Callable
from typing import Any

import torch

from lanewise.core.registry import Op

Lowering = Callable[[Op, Any, tuple, dict[str, Any]], Any]

# Later entries go first. Each lowering rewrites a call as calls that hold none of its kind.
lowerings: list[tuple[type | tuple[type, ...], Lowering]] = []


class StandIn:
    __slots__ = ()

    def as_tensor(self) -> torch.Tensor:
        """What this is worth where a tensor is wanted."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        from lanewise.core.dispatch import dispatch

        return dispatch(func, args, kwargs or {})
