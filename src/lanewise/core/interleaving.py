"""Puts together the values of groups of lanes, each lane in its own row."""

from collections.abc import Sequence
from functools import cached_property

import torch

from lanewise.core.lanes import savable
from lanewise.core.torch_private import has_values, no_torch_function

# With fewer elements in a piece, a call for each costs more than a second copy of all.
_LEAST_SCATTERED = 1 << 11


class Interleaving:
    """The ``rows`` of the groups cover a range from 0."""

    def __init__(self, rows: Sequence[torch.Tensor]) -> None:
        self._rows = rows

    @cached_property
    def _origins(self) -> torch.Tensor:
        with no_torch_function():
            listed = torch.cat(list(self._rows))
            positions = torch.arange(len(listed), device=listed.device)
            return torch.empty_like(listed).index_copy_(0, listed, positions)

    def __call__(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        first = pieces[0]
        is_large = sum(piece.numel() for piece in pieces) >= _LEAST_SCATTERED * len(pieces)
        if not is_large or not all(_can_be_scattered(piece, first.dtype) for piece in pieces):
            return torch.cat(list(pieces)).index_select(0, savable(self._origins).to(first.device))
        with no_torch_function():
            whole = first.new_empty((sum(map(len, self._rows)), *first.shape[1:]))
            for rows, piece in zip(self._rows, pieces, strict=True):
                whole.index_copy_(0, rows.to(whole.device), piece)
        return whole


def _can_be_scattered(piece: torch.Tensor, dtype: torch.dtype) -> bool:
    """The gradient of each scatter would be as large as the whole."""
    is_plain = type(piece) is torch.Tensor and has_values(piece) and not piece.requires_grad
    return is_plain and piece.dtype is dtype and dtype.is_floating_point and dtype.itemsize > 1
