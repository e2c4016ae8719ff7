"""Methods of Tensor that torch lacks, or that are called too often to go the long way round."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from lanewise.core import primitives
from lanewise.core.agreement import refuse_batching
from lanewise.core.dim import Dim
from lanewise.core.dispatch import dispatch
from lanewise.core.stand_in import StandIn
from lanewise.core.tensor import Tensor
from lanewise.ops import dim_functions


def _restored(data: torch.Tensor, dims: tuple[Dim, ...]) -> torch.Tensor:
    return primitives.bind(data, range(len(dims)), dims)


def _reduce(self: Tensor, protocol: int) -> tuple:
    data = primitives.order(self, self.dims)
    if isinstance(data, Tensor):
        refuse_batching("a tensor cannot be pickled inside a vmap or branch; return it first")
    return _restored, (data.detach().requires_grad_(data.requires_grad), self.dims)


def _deepcopy(self: Tensor, memo: dict) -> torch.Tensor:
    """The copy has the same dims: they are the loop's variables, not the tensor's contents."""
    if memo.setdefault(("cell", id(self._cell)), self) is not self:
        refuse_batching("deepcopy meets two views of one tensor; clone them, or copy their base")
    clone = self.detach().clone().requires_grad_(self.requires_grad)
    memo[id(self)] = clone
    vars(clone).update(copy.deepcopy(vars(self), memo))
    return clone


def _direct(func: Callable[..., Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return dispatch(func, args, kwargs)

    method.__name__, method.__doc__ = func.__name__, func.__doc__
    return method


def _operator(func: Callable[..., Any]) -> Callable[..., Any]:
    operands = (torch.Tensor, int, float, StandIn)

    def method(self: Tensor, other: Any) -> Any:
        return (
            dispatch(func, (self, other), {}) if isinstance(other, operands) else func(self, other)
        )

    return method


Tensor.order = dim_functions.order  # type: ignore[attr-defined]
Tensor.index = dim_functions.index  # type: ignore[assignment,method-assign]
Tensor.__reduce_ex__ = _reduce  # type: ignore[assignment,method-assign]
Tensor.__deepcopy__ = _deepcopy  # type: ignore[assignment,method-assign]
Tensor.__copy__ = lambda self: self.view_as(self)  # type: ignore[attr-defined]

# Torch would refuse a Dim in some of these before we saw it.
_DIRECT = "__getitem__ __setitem__ expand split flip sum mean sin cos exp abs tanh sqrt clone"
for _name in _DIRECT.split():
    setattr(Tensor, _name, _direct(getattr(torch.Tensor, _name)))
for _name in "add radd sub mul rmul truediv matmul lt le gt ge".split():
    setattr(Tensor, f"__{_name}__", _operator(getattr(torch.Tensor, f"__{_name}__")))
