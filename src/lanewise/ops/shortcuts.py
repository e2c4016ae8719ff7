"""The commonest calls in their commonest form, which cost too little to go the long way round.

Each gives what the full path would, or None to leave the call to it.
"""

from __future__ import annotations

from typing import Any

import torch

from lanewise.core.batched import Batched, same_dims
from lanewise.core.cell import Cell
from lanewise.core.dim import Dim
from lanewise.core.registry import shortcut
from lanewise.core.scope import ROOT, Scope
from lanewise.core.tensor import Tensor, make_tensor
from lanewise.core.torch_private import no_torch_function
from lanewise.ops.products import Product, deferred

_MULTIPLY = torch.Tensor.__mul__


def _current(tensor: Any, scope: Scope) -> Any:
    """The value of a Tensor with dims, if it is at hand."""
    if type(tensor) is Tensor and tensor._lanes is scope.lanes:
        if tensor._stamp == tensor._cell.version and tensor._value.dims:
            return tensor._value
    return None


def _computed(scope: Scope, dims: tuple[Dim, ...], func: Any, *args: Any) -> Tensor | None:
    with no_torch_function():
        try:
            value = Batched(func(*args), dims)
        except (RuntimeError, TypeError):  # the full path finds the lanes that it belongs to
            return None
        return make_tensor(value, Cell(value, scope), (), scope.lanes)


@shortcut(
    *"sin cos tan exp log sqrt rsqrt abs neg tanh sigmoid relu square clone __invert__".split()
)
def _unary(scope: Scope, func: Any, args: tuple) -> Tensor | None:
    if len(args) != 1 or type(value := _current(args[0], scope)) is not Batched:
        return None
    return _computed(scope, value.dims, func, value.data)


_ARITHMETIC = "add radd sub mul rmul truediv lt le gt ge eq ne and or".split()


@shortcut(*_ARITHMETIC, *(f"__{name}__" for name in _ARITHMETIC), "div", "maximum", "minimum")
def _binary(scope: Scope, func: Any, args: tuple) -> Tensor | None:
    if len(args) != 2 or type(left := _current(args[0], scope)) is not Batched:
        return None
    if type(args[1]) is float or type(args[1]) is int:
        return _computed(scope, left.dims, func, left.data, args[1])
    right = _current(args[1], scope)
    if type(right) is not Batched:
        return None
    if left.dims is not right.dims and not same_dims(left.dims, right.dims):
        return _put_off(scope, left, right) if func is _MULTIPLY else None
    with no_torch_function():
        a, b = left.data, right.data
        if a.dtype is not b.dtype or a.is_cpu is not b.is_cpu:
            return None
        if a.ndim != b.ndim:
            a, b = left.aligned(left.dims, right.ndim), right.aligned(right.dims, left.ndim)
    return _computed(scope, left.dims, func, a, b)


def _put_off(scope: Scope, left: Batched, right: Batched) -> Tensor | None:
    with no_torch_function():
        if (product := deferred(left, right)) is NotImplemented:
            return None
        return make_tensor(product, Cell(product, scope), (), scope.lanes)


@shortcut("sum")
def _sum_along_dim(scope: Scope, func: Any, args: tuple) -> torch.Tensor | None:
    if len(args) != 2 or type(dim := args[1]) is not Dim or scope is not ROOT:
        return None
    if (value := _current(args[0], scope)) is None:
        return None
    dims = value.dims
    for axis, other in enumerate(dims):  # noqa: B007
        if other is dim:
            break
    kept = dims[:axis] + dims[axis + 1 :]
    if other is not dim or not kept:
        return None
    if type(value) is Product and value.pending:
        with no_torch_function():
            value = value.summed([dim])
            return make_tensor(value, Cell(value, scope), (), None)
    return _computed(scope, kept, func, value.data, axis)


@shortcut("__getitem__")
def _bind_leading(scope: Scope, _: Any, args: tuple) -> Tensor | None:
    tensor, dims = args[0], args[1] if type(args[1]) is tuple else args[1:]
    if scope is not ROOT or type(tensor) is not torch.Tensor or not dims:
        return None
    shape = tensor.shape
    for dim, size in zip(dims, shape, strict=False):
        if type(dim) is not Dim or dim._size != size:
            return None
    if len(dims) > len(shape) or len(set(dims)) < len(dims) or tensor.layout is not torch.strided:
        return None
    value = Batched(tensor, dims)
    with no_torch_function():
        return make_tensor(value, Cell(value, None), (), None)
