"""Leaving torch: Python numbers, lists, NumPy arrays and text."""

from typing import Any

import torch

from lanewise.core.agreement import agreed_value, go_lane_by_lane
from lanewise.core.batched import Batched, as_batched
from lanewise.core.errors import Untraceable
from lanewise.core.lanes import roots_of
from lanewise.core.primitives import agreed, common, require
from lanewise.core.reading import value_of
from lanewise.core.registry import lowering, rule
from lanewise.core.scope import current_scope
from lanewise.core.tensor import Tensor
from lanewise.core.torch_private import no_torch_function
from lanewise.ops.layout import Value

_NUMPY = "NumPy takes one example at a time; use torch ops for this step"


@lowering("item", "tolist", "__float__", "__complex__", "__index__")
def _value(func: Any, tensor: torch.Tensor) -> Any:
    if func.__name__ != "tolist" and tensor.numel() != 1:
        with no_torch_function():
            return func(torch.empty(tensor.shape, dtype=tensor.dtype))  # torch words the error
    plain = agreed(tensor)
    with no_torch_function():
        return func(plain.detach())


@lowering("__int__")
def _integer(func: Any, tensor: torch.Tensor) -> Any:
    return _value(func, tensor.trunc() if tensor.is_floating_point() else tensor)


@lowering("__bool__", "is_nonzero")
def _truth(func: Any, input: torch.Tensor) -> Any:
    return _value(func, input if input.dtype == torch.bool else input != 0)


@lowering("_is_all_true")
def _validation(_: Any, valid: torch.Tensor) -> Any:
    """``torch.distributions`` raises unless this holds, so graphs and dims need not branch."""
    if not (current_scope().interpreter.recording or (isinstance(valid, Tensor) and valid.dims)):
        return NotImplemented
    require(valid.all(), ValueError("a distribution got a value outside its constraints"))
    return True


@lowering("equal")
def _equal(_: Any, input: torch.Tensor, other: torch.Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


@lowering("allclose")
def _allclose(_: Any, *args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())


@rule(common, primitive=True)
def _common(_: Any, source: Value) -> int:
    return common_size(as_batched(source))


def common_size(value: Batched) -> int:
    """A size that all lanes have. A vmap regroups until they do; dims cannot."""
    if value.data.numel() and all(dim._frame is None for dim in roots_of(value.dims)):
        least, most = map(int, value.data.aminmax())
        if least != most:
            raise RuntimeError(
                f"a shape depends on data: an axis has size {least} in one lane of "
                f"{roots_of(value.dims)} but {most} in another; order those dims first, or use "
                "vmap, which lets temporary shapes differ"
            )
        return least
    return int(agreed_value(value))


@lowering("numpy", "__array__")
def _to_numpy(func: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    scope = current_scope()
    if scope.interpreter.recording:
        raise Untraceable("a graph cannot hold a detour through NumPy; use torch ops for this step")
    value = value_of(tensor)
    # The array may be written to, and that must reach just this lane.
    go_lane_by_lane(value.dims, _NUMPY)
    with no_torch_function():
        array = func(agreed_value(value), *args, **kwargs)
    if isinstance(tensor, Tensor) and tensor._cell.scope is not None and array.base is not None:
        # It is the same in all lanes for now, and would move if they came to differ.
        tensor._cell.pair(array)
        if tensor._cell.home is not scope.lanes:
            array.flags.writeable = False
    return array


@lowering("__format__")
def _format(func: Any, tensor: torch.Tensor, spec: str) -> Any:
    if not isinstance(tensor, Tensor):
        with no_torch_function():
            return func(tensor, spec)
    if tensor.ndim or (not spec and (tensor.dims or current_scope().interpreter.recording)):
        return format(repr(tensor), spec)
    return format(tensor.item(), spec)


@lowering("__repr__")
def _repr(func: Any, tensor: torch.Tensor, **kwargs: Any) -> Any:
    if isinstance(tensor, Tensor) and not isinstance(tensor._cell.value, Batched):
        return f"traced tensor of {tensor.dtype}{list(tensor.shape)} with dims={tensor.dims}"
    value = value_of(tensor)
    with no_torch_function():
        text = func(value.data, **kwargs)
    if not value.dims:
        return text
    # In the order of memory, which for a view is the order of its base's axes.
    labels = [*value.dims, *range(value.ndim)]
    order = list(range(len(labels)))
    with no_torch_function():
        by_stride = sorted(order, key=lambda axis: -value.data.stride()[axis])
        if [axis for axis in by_stride if axis >= len(value.dims)] == order[len(value.dims) :]:
            order = by_stride
        data = value.data.permute(order)
        return f"{data}\nwith dims={tuple(labels[axis] for axis in order)} sizes={(*data.shape,)}"
