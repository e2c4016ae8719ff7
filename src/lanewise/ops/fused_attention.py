"""The formula of attention, run by torch's fused kernel wherever that gives the same NaNs."""

from __future__ import annotations

from math import inf, prod

import torch
import torch.nn.functional as F

from lanewise.core.batched import Batched, dims_of
from lanewise.core.dim import Dim
from lanewise.core.reading import tensor_of, value_of
from lanewise.core.scope import current_scope
from lanewise.core.torch_private import has_values, no_torch_function
from lanewise.ops.layout import sizes_of


class Attention:
    """``softmax(q @ k.mT * scale, masked) @ v``. A bool mask keeps, and any other is added."""

    __name__ = "scaled_dot_product_attention"

    def __init__(self, scale: float) -> None:
        self._scale = scale

    def __call__(self, *operands: torch.Tensor) -> torch.Tensor:
        if current_scope().interpreter.recording:
            return self._formula(*operands)
        q, k, v, *mask = values = list(map(value_of, operands))
        # Dims that only the queries have are more queries, and those of the values more features.
        of_keys, of_scores = {*k.dims, *v.dims}, set(dims_of([q, k, *mask]))
        rows = tuple(dim for dim in dims_of([q, *mask]) if dim not in of_keys)
        columns = tuple(dim for dim in v.dims if dim not in of_scores)
        batch = tuple(dim for dim in dims_of(values) if dim not in {*rows, *columns})
        with no_torch_function():
            rank = max(value.ndim for value in values)
            data = [_folded(x, batch, rows, -2, rank) for x in (q, *mask)]
            data[1:1] = _folded(k, batch, (), -2, rank), _folded(v, batch, columns, -1, rank)
            result = self._fused(*data) if self._is_tame(*data) else self._formula(*data)
            result = result.unflatten(-1, (*sizes_of(columns), v.shape[-1]))
            place = result.ndim - len(columns) - 2
            result = result.unflatten(place, (*sizes_of(rows), q.shape[-2]))
            spots = [*range(place, place + len(rows)), *range(-len(columns) - 1, -1)]
            result = result.movedim(spots, list(range(len(spots))))
        return tensor_of(Batched(result, (*rows, *columns, *batch)))

    def _formula(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        scores = q @ k.mT * self._scale
        if mask is not None:
            scores = torch.where(mask, scores, -inf) if mask.dtype == torch.bool else scores + mask
        return scores.softmax(-1) @ v

    def _is_tame(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None = None
    ) -> bool:
        """The kernel gives zeros for a row with no finite score, and skips some masked NaNs."""
        if not all(has_values(x) and x.numel() for x in (q, k, v)):
            return False
        sizes = [torch.stack(x.detach().aminmax()).abs().amax().double() for x in (q, k, v)]
        bound = sizes[0] * sizes[1] * q.shape[-1] * max(self._scale, 1)
        is_tame = (bound < torch.finfo(q.dtype).max / 4) & sizes[2].isfinite()
        if mask is not None:
            rows = mask.any(-1) if mask.dtype == torch.bool else mask.detach().amax(-1).isfinite()
            is_tame &= rows.all()
        return bool(is_tame)

    def _fused(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        operands = [x for x in (q, k, v, mask) if x is not None]
        batch = [max(sizes) for sizes in zip(*(x.shape[:-2] for x in operands), strict=True)]

        def on_four_axes(x: torch.Tensor) -> torch.Tensor:
            shape = (prod(batch[:-1]), prod(batch[-1:]), *x.shape[-2:])
            rows = x if x.stride(-1) == 1 else x.contiguous()  # or torch skips its fused kernel
            return rows.expand(*batch, *x.shape[-2:]).reshape(shape)

        is_causal = False
        if mask is not None and prod(mask.shape[:-2]) == 1:
            mask = mask.reshape(mask.shape[-2:])
            is_causal = mask.dtype == torch.bool and mask.equal(torch.ones_like(mask).tril())
        elif mask is not None:
            mask = on_four_axes(mask)
        result = F.scaled_dot_product_attention(
            on_four_axes(q),
            on_four_axes(k),
            on_four_axes(v),
            attn_mask=None if is_causal else mask,
            is_causal=is_causal,
            scale=self._scale,
        )
        return result.reshape(*batch, *result.shape[-2:])


def _folded(
    value: Batched, batch: tuple[Dim, ...], extra: tuple[Dim, ...], axis: int, rank: int
) -> torch.Tensor:
    """The data with an axis for each batch dim, and with ``extra`` merged into a matrix axis."""
    data = value.leading(extra).aligned((*extra, *batch), rank)
    first = data.ndim + axis - len(extra)
    moved = data.movedim(list(range(len(extra))), list(range(first, first + len(extra))))
    return moved.flatten(first, first + len(extra))
