"""The commonest calls in their commonest form, which cost too little to go the long way round.

Each gives what the full path would, or None to leave the call to it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lanewise.core.batched import Batched, same_dims
from lanewise.core.cell import Cell
from lanewise.core.dim import Dim
from lanewise.core.reading import read
from lanewise.core.registry import shortcut
from lanewise.core.scope import ROOT, Scope
from lanewise.core.tensor import Tensor, make_tensor
from lanewise.core.torch_private import no_torch_function
from lanewise.ops.products import Product, deferred

# Takes the torch function and one or two operands, with a ``Batched`` for each that has dims.
Computation = Callable[..., Batched | None]
COMPUTATIONS: dict[str, Computation] = {}
# These are left to the full path, which finds the lanes that they belong to.
FAILURES = (RuntimeError, TypeError, IndexError)
ABSENT: Any = object()

UNARY = "sin cos tan exp log sqrt rsqrt abs neg tanh sigmoid square".split()
_OPERATORS = "add radd sub mul rmul truediv lt le gt ge eq ne and or".split()
_MULTIPLICATIONS = (torch.Tensor.__mul__, torch.Tensor.mul, torch.mul)
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def value_at_hand(operand: Any, scope: Scope) -> Any:
    """The live lanes of a Tensor with dims; anything else is left as it is."""
    if type(operand) is not Tensor:
        return operand
    lanes = scope.lanes
    if operand._lanes is lanes and operand._stamp == operand._cell.version:
        value = operand._value
    elif lanes is None or operand._views or operand._applications or len(operand._value.dims) > 1:
        value = read(operand, lanes)
    else:
        value = lanes.gathered(operand._cell) or read(operand, lanes)
    return value if value.dims else operand


def _computation(*names: str) -> Callable[[Computation], Computation]:
    def register(compute: Computation) -> Computation:
        @shortcut(*names)
        def on_tensors(scope: Scope, func: Any, args: tuple) -> Tensor | None:
            count = len(args)
            if count not in (1, 2):
                return None
            with no_torch_function():
                left, right = value_at_hand(args[0], scope), args[-1] if count == 2 else ABSENT
                if type(right) is Tensor:
                    right = value_at_hand(right, scope)
                try:
                    value = compute(func, left, right)
                except FAILURES:
                    return None
                if value is None:
                    return None
                return make_tensor(value, Cell(value, scope), (), scope.lanes)

        COMPUTATIONS.update(dict.fromkeys(names, compute))
        return compute

    return register


@_computation(*UNARY, "relu", "clone", "__neg__", "__invert__")
def _unary(func: Any, value: Any, extra: Any = ABSENT) -> Batched | None:
    if type(value) is not Batched or extra is not ABSENT:
        return None
    return Batched(func(value.data), value.dims)


@_computation(*_OPERATORS, *(f"__{name}__" for name in _OPERATORS), "div", "maximum", "minimum")
def _binary(func: Any, left: Any, right: Any) -> Batched | None:
    if type(left) is not Batched:
        return None
    if type(right) is not Batched:
        is_number = type(right) is float or type(right) is int
        return Batched(func(left.data, right), left.dims) if is_number else None
    dims = left.dims
    if dims is not right.dims and not same_dims(dims, right.dims):
        return deferred(left, right) if func in _MULTIPLICATIONS else None
    a, b = left.data, right.data
    if a.dtype is not b.dtype or a.is_cpu is not b.is_cpu:
        return None
    if surplus := a.ndim - b.ndim:
        for _ in range(surplus):
            b = b.unsqueeze(len(dims))
        for _ in range(-surplus):
            a = a.unsqueeze(len(dims))
    return Batched(func(a, b), dims)


@_computation("matmul", "__matmul__")
def _with_shared_matrix(_: Any, left: Any, right: Any) -> Batched | None:
    product: Any
    if type(left) in _PLAIN and type(right) is Batched:
        matrix, vectors, product = left, right, torch.nn.functional.linear
    elif type(right) in _PLAIN and type(left) is Batched:
        matrix, vectors, product = right, left, torch.matmul
    else:
        return None
    is_vector = vectors.data.ndim == len(vectors.dims) + 1
    if not is_vector or matrix.ndim != 2 or matrix.layout is not torch.strided:
        return None
    return Batched(product(vectors.data, matrix), vectors.dims)


@_computation("sum")
def _sum(_: Any, value: Any, dim: Any = ABSENT) -> Batched | None:
    if dim is ABSENT:
        return _over_vector(torch.sum, value)
    if type(dim) is not Dim or not isinstance(value, Batched) or len(dims := value.dims) < 2:
        return None
    for axis, other in enumerate(dims):
        if other is dim:
            if type(value) is Product and value.pending:
                return value.summed((dim,))
            return Batched(torch.sum(value.data, axis), dims[:axis] + dims[axis + 1 :])
    return None


@_computation("mean", "amax", "amin", "argmax", "argmin", "any", "all")
def _reduction(func: Any, value: Any, extra: Any = ABSENT) -> Batched | None:
    return _over_vector(func, value) if extra is ABSENT else None


@_computation("max", "min")
def _extreme(func: Any, value: Any, extra: Any = ABSENT) -> Batched | None:
    if extra is not ABSENT or type(value) is not Batched or value.data.requires_grad:
        return None
    return _over_vector(torch.amax if func.__name__ == "max" else torch.amin, value)


def _over_vector(reduce: Any, value: Any) -> Batched | None:
    if type(value) is not Batched or value.data.ndim != len(value.dims) + 1:
        return None
    return Batched(reduce(value.data, -1), value.dims)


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
