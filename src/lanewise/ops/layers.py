"""Layers of ``torch.nn``: lanes fold into the op's batch axis, and shared weights stay shared."""

from collections.abc import Sequence
from typing import Any

import torch

from lanewise.core.batched import Batched, as_batched, dims_of
from lanewise.core.primitives import take
from lanewise.core.registry import lowering, op_of, rule
from lanewise.core.tensor import Tensor
from lanewise.core.trees import map_arguments
from lanewise.ops.fallback import lane_by_lane
from lanewise.ops.gathers import check_in_range
from lanewise.ops.layout import Value, any_batched, folded, unfolded
from lanewise.ops.shared_weights import convolution_of_shared, unspread

# How many axes one item of the op's batch has.
_ITEM_RANK = {
    name.format(rank): rank + 1
    for rank in (1, 2, 3)
    for name in (
        *("conv{}d", "conv_transpose{}d", "avg_pool{}d", "max_pool{}d"),
        *("max_pool{}d_with_indices", "adaptive_avg_pool{}d", "adaptive_max_pool{}d"),
        *("upsample_nearest{}d", "_upsample_nearest_exact{}d"),
    )
} | {
    **dict.fromkeys(("upsample_linear1d", "col2im"), 2),
    **dict.fromkeys(("upsample_bilinear2d", "upsample_bicubic2d", "im2col"), 3),
    **dict.fromkeys(("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"), 3),
    "upsample_trilinear3d": 4,
}


def on_items(func: Any, input: Batched, rank: int, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function on a batch of all lanes' items, which have ``rank`` axes each."""
    if input.ndim - rank not in (0, 1) or any_batched(args, kwargs):
        return NotImplemented
    own = input.shape[: input.ndim - rank]
    result = func(folded(input, input.dims, len(own)), *args, **kwargs)
    return map_arguments(lambda data: unfolded(data, input.dims, own), result)


@rule(*_ITEM_RANK, fresh=True)
def _folding(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    name = op_of(func).name
    if not isinstance(input, Batched):
        return NotImplemented
    if name in ("conv1d", "conv2d", "conv3d") and args and unspread(args[0]) is not None:
        return convolution_of_shared(input, *args, **kwargs)
    return on_items(func, input, _ITEM_RANK[name], *args, **kwargs)


@rule("pad", fresh=True)
def _pad(func: Any, input: Any, pad: Sequence, mode: str = "constant", value: Any = None) -> Any:
    if any_batched(pad, value) or len(pad) > 2 * input.ndim:
        return NotImplemented
    if mode == "constant":
        return Batched(func(input.data, pad, mode, value), input.dims)
    return on_items(func, input, len(pad) // 2 + 1, pad, mode, value)


@rule("pixel_shuffle", "pixel_unshuffle", fresh=True)
def _shuffle(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    return on_items(func, input, 3, *args, **kwargs)


@rule("grid_sampler", fresh=True)
def _grid_sampler(func: Any, input: Value, grid: Value, *args: Any) -> Any:
    dims = dims_of((input, grid))
    if not input.ndim or input.shape[:1] != grid.shape[:1]:
        return NotImplemented
    return unfolded(
        func(folded(input, dims, 1), folded(grid, dims, 1), *args), dims, input.shape[:1]
    )


@lowering("embedding")
def _embedding_of_own_table(
    _: Any, weight: Any, indices: Any, padding_idx: int = -1, by_count: bool = False, *rest: Any
) -> Any:
    if not isinstance(weight, Tensor) or by_count or any(rest) or indices.is_floating_point():
        return NotImplemented
    rows = take(weight, torch.where(indices < 0, weight.shape[0], indices).long())
    return (
        rows if padding_idx < 0 else rows.where((indices != padding_idx)[..., None], rows.detach())
    )


@rule("embedding", fresh=True)
def _embedding(
    func: Any, weight: Any, indices: Any, padding_idx: int = -1, by_count: bool = False, *rest: Any
) -> Any:
    if isinstance(weight, Batched) or by_count:
        return lane_by_lane(func, weight, indices, padding_idx, by_count, *rest)
    check_in_range(as_batched(weight), [indices])
    return Batched(func(weight, indices.data, padding_idx, by_count, *rest), indices.dims)
