"""What two calls must have in common to share a trace, besides the Python state that it read."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

import torch

from lanewise.control.numbers import Number
from lanewise.core.dim import Dim
from lanewise.core.reading import value_of
from lanewise.core.switches import autocast_state
from lanewise.core.tensor import Tensor
from lanewise.core.torch_private import no_torch_function
from lanewise.graph.calls import frozen
from lanewise.graph.tracing import Arguments

_BY_VALUE = frozenset({bytes, range, torch.Size, torch.layout, torch.memory_format})


def form_of(tensor: torch.Tensor, lanes: tuple[Dim, ...]) -> Hashable:
    """All that a trace can tell of a tensor. The sizes of ``lanes`` are left out."""
    if type(tensor) is Tensor:
        value, positions = value_of(tensor), {dim: k for k, dim in enumerate(lanes)}
        with no_torch_function():
            if not value.dims:
                return form_of(value.data, lanes)
            dims = tuple(positions.get(dim, dim) for dim in value.dims)
            return (
                dims,
                value.shape,
                value.strides,
                value.dtype,
                value.device,
                value.requires_grad,
                value.data.is_neg(),
            )
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.layout, None
    return (
        type(tensor),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.requires_grad,
        tensor.is_neg(),
    )


def key_of(arguments: Arguments, lanes: tuple[Dim, ...]) -> tuple[Hashable, dict[int, Any]]:
    """The key without the ints and floats among the leaves, and those by position."""
    parts: list[Any] = [
        arguments.form,
        len(lanes),
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
        autocast_state(),
    ]
    numbers: dict[int, Any] = {}
    firsts: dict[int, int] = {}
    for position, leaf in enumerate(arguments.leaves):
        kind = type(leaf)
        if isinstance(leaf, torch.Tensor):
            parts.append((firsts.setdefault(id(leaf), position), form_of(leaf, lanes)))
        elif kind is float or kind is int:
            parts.append(kind)
            numbers[position] = leaf
        elif kind is Number:
            parts.append((kind, firsts.setdefault(id(leaf), position), form_of(leaf.tensor, lanes)))
        else:
            parts.append((kind, leaf) if kind in _BY_VALUE else frozen(leaf))
    return tuple(parts), numbers


def constants_among(numbers: dict[int, Any], varying: Collection[int]) -> Hashable:
    if not numbers:
        return ()
    return tuple([None if k in varying else repr(number) for k, number in numbers.items()])
