"""Indexing by integer tensors and by masks, where the tensor and its indices may both have dims."""

from collections.abc import Sequence
from typing import Any

import torch

from lanewise.core.batched import Batched, as_batched, dims_of
from lanewise.core.dim import Dim
from lanewise.core.primitives import pick, take
from lanewise.core.registry import lowering, op_of, rule
from lanewise.core.strides import picked_strides, stride_order
from lanewise.ops.layout import Value, any_batched, data_axis, lane_axis, sizes_of
from lanewise.ops.python_values import common_size


class _Gather:
    """``data[index]`` has the axes: ``picked``, those of the indices, ``others``, the rest."""

    def __init__(self, base: Batched, indices: Sequence[Value]) -> None:
        self.picked = dims_of(indices)
        self.rank = max(index.ndim for index in indices)
        # Torch would read a 0-d index as a number, which waits for a device and cannot be exported.
        self._padding = int(not self.picked and not self.rank)
        in_both = [dim for dim in self.picked if dim in set(base.dims)]
        self.others = tuple(dim for dim in base.dims if dim not in set(self.picked))
        self.data = base.aligned((*in_both, *self.others))
        if self.others:
            self.data = _moved(self.data, len(base.dims), len(in_both), len(indices))
        own = [Batched(torch.arange(dim.size, device=base.device), (dim,)) for dim in in_both]
        self.index = tuple(self._aligned(as_batched(i), base.device) for i in (*own, *indices))
        self.dims: tuple[Dim, ...] = (*self.picked, *self.others)
        self.ndim = self.rank + base.ndim - len(indices)
        check_in_range(base, indices)

    def _aligned(self, index: Batched, device: torch.device) -> torch.Tensor:
        return index.aligned(self.picked, self.rank + self._padding).to(device)

    def read(self) -> Batched:
        data = self.data[self.index]
        if self._padding:
            data = data[0].clone()
        return Batched(_moved(data, len(self.picked), len(self.dims), self.rank), self.dims)

    def write(self, value: Batched, *, accumulate: bool = False) -> None:
        data = _moved(
            value.aligned(self.dims, self.ndim), len(self.dims), len(self.picked), self.rank
        )
        self.data.index_put_(self.index, data.clone(), accumulate)


def _moved(data: torch.Tensor, source: int, destination: int, count: int) -> torch.Tensor:
    if source == destination or not count:
        return data
    return data.movedim(
        [*range(source, source + count)], [*range(destination, destination + count)]
    )


def check_in_range(base: Batched, indices: Sequence[Value]) -> None:
    """A device would answer with an assertion that takes its context down."""
    if base.device.type == "cpu":
        return
    for axis, (index, size) in enumerate(zip(indices, base.shape, strict=False)):
        positions = as_batched(index).data
        if bool(((positions < -size) | (positions >= size)).any()):
            raise IndexError(f"index out of range for dimension {axis} with size {size}")


@rule(take, primitive=True, fresh=True)
def _take(_: Any, source: Value, *indices: Value) -> Batched:
    return _Gather(as_batched(source), indices).read()


@rule(pick, primitive=True)
def _pick(_: Any, source: Value, *indices: Value) -> Batched:
    base = as_batched(source)
    value = _Gather(base, indices).read()
    if value.ndim < 2:
        return value
    strides = picked_strides(base.strides, [index.ndim for index in indices])
    return value if strides is None else value.in_order(stride_order(value.shape, strides))


def _put_back(changed: Batched, source: Value, *indices: Value) -> None:
    _Gather(as_batched(source), indices).write(changed)


op_of(pick).write_back = _put_back


@rule("index_put", "index_put_")
def _index_put(func: Any, input: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    if any(index is None or index.dtype not in (torch.int32, torch.int64) for index in indices):
        return NotImplemented
    target = as_batched(input)
    if not op_of(func).writes:
        target = target.leading(dims_of((input, *indices, values))).packed()
    _Gather(target, indices).write(as_batched(values), accumulate=accumulate)
    return target


@rule("index_select", fresh=True)
def _index_select(_: Any, input: Any, dim: int, index: Any) -> Any:
    if not input.ndim or index.ndim != 1:
        return NotImplemented
    if not isinstance(index, Batched):
        return Batched(input.data.index_select(data_axis(input, dim), index), input.dims)
    if isinstance(input, Batched):
        return NotImplemented
    axis, count = lane_axis(dim, input.ndim), len(index.dims)
    data = input.index_select(axis, index.data.flatten()).unflatten(axis, index.data.shape)
    return Batched(_moved(data, axis, 0, count), index.dims)


@rule("gather", fresh=True)
def _gather(_: Any, input: Any, dim: int, index: Any, *, sparse_grad: bool = False) -> Any:
    if not input.ndim or input.ndim != index.ndim or sparse_grad:
        return NotImplemented
    dims = dims_of((input, index))
    source, positions = as_batched(input).expanded(dims), as_batched(index).expanded(dims)
    return Batched(source.gather(len(dims) + lane_axis(dim, input.ndim), positions), dims)


@rule(*"scatter scatter_add scatter_reduce scatter_ scatter_add_ scatter_reduce_".split())
def _scatter(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 3 or not input.ndim or any_batched(args[0], args[3:], kwargs):
        return NotImplemented
    dim, index, source, *rest = args
    operands = [input, index, source]
    if any(isinstance(x, Batched | torch.Tensor) and x.ndim != input.ndim for x in operands):
        return NotImplemented
    dims = dims_of(operands)
    target, index, source = (
        as_batched(x).expanded(dims) if isinstance(x, Batched | torch.Tensor) else x
        for x in operands
    )
    axis = len(dims) + lane_axis(dim, input.ndim)
    return Batched(func(target, axis, index, source, *rest, **kwargs), dims)


@rule("nonzero", "argwhere")
def _nonzero(_: Any, value: Batched, *, as_tuple: bool = False) -> Any:
    """The lanes are regrouped by how many they have, not by where those are."""
    count = len(value.dims)
    mask = value.data != 0 if value.ndim else (value.data != 0).unsqueeze(-1)
    total = common_size(Batched(mask.flatten(count).sum(-1), value.dims))
    found = mask.nonzero()[:, count:].reshape(*sizes_of(value.dims), total, mask.ndim - count)
    if as_tuple:
        return tuple(Batched(column, value.dims) for column in found.unbind(-1))
    return Batched(found[..., : value.ndim].clone(), value.dims)


@lowering("masked_select")
def _masked_select(_: Any, input: torch.Tensor, mask: torch.Tensor) -> Any:
    if mask.dtype != torch.bool:
        return NotImplemented
    values, chosen = torch.broadcast_tensors(input, mask)
    return values[chosen]


@rule("one_hot", fresh=True)
def _one_hot(func: Any, tensor: Any, num_classes: Any = -1) -> Any:
    if isinstance(num_classes, Batched) or not tensor.shape.numel():
        return NotImplemented
    if num_classes == -1:
        largest = tensor.data.reshape(*sizes_of(tensor.dims), tensor.shape.numel()).amax(-1)
        num_classes = common_size(Batched(largest, tensor.dims)) + 1
    return Batched(func(tensor.data, num_classes), tensor.dims)


@lowering("select_scatter", "slice_scatter", "diagonal_scatter")
def _into_view(func: Any, input: Any, src: Any, *args: Any, **kwargs: Any) -> Any:
    """Under ``torch.vmap`` these give wrong gradients for an input that lanes share."""
    views: dict[str, Any] = {"select": torch.select, "slice": _sliced, "diagonal": torch.diagonal}
    view = views[func.__name__.removesuffix("_scatter")]
    if view(input, *args, **kwargs).shape != src.shape:
        return NotImplemented
    # With the dims of both, even where a new tensor could not gain any.
    result = torch.where(src.new_ones((), dtype=torch.bool), input, input)
    view(result, *args, **kwargs).copy_(src)
    return result


def _sliced(input: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    return input[(*[slice(None)] * lane_axis(dim, input.ndim), slice(start, end, step))]


@lowering("index_fill", "index_fill_")
def _index_fill(func: Any, input: Any, dim: int, index: Any, value: Any) -> Any:
    """Under ``torch.vmap`` the gradient of the value counts a repeated index twice."""
    if not isinstance(value, torch.Tensor):
        return NotImplemented
    axis = lane_axis(dim, max(input.ndim, 1))
    shape = [size if n == axis else 1 for n, size in enumerate(input.shape)]
    mask = torch.zeros(shape, dtype=torch.bool, device=input.device).index_fill(axis, index, True)
    return input.masked_fill_(mask, value) if op_of(func).writes else input.masked_fill(mask, value)
