"""Sums of products of plain tensors with labelled axes, as matmuls."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import torch

Term = tuple[torch.Tensor, Sequence[Hashable]]


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """For a matmul that stands for ops which autocast leaves alone."""
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def contract(terms: Sequence[Term], output: Sequence[Hashable]) -> torch.Tensor:
    """Multiplies the terms and sums over every label that is not in the output."""
    numbers: dict[Hashable, int] = {}
    numbered = [(x, [numbers.setdefault(k, len(numbers)) for k in labels]) for x, labels in terms]
    wanted = [numbers[label] for label in output]
    if len(numbered) > 2:
        shapes = tuple((tuple(labels), tuple(x.shape)) for x, labels in numbered)
        for group in contraction_order(shapes, tuple(wanted))[:-1]:
            taken = [numbered.pop(position) for position in sorted(group, reverse=True)]
            needed = set(wanted).union(*(labels for _, labels in numbered))
            kept = [k for k in dict.fromkeys(k for _, ks in taken for k in ks) if k in needed]
            numbered.append((_einsum(taken, kept), kept))
    return _einsum(numbered, wanted)


def _einsum(terms: Sequence[tuple[torch.Tensor, list[int]]], output: list[int]) -> torch.Tensor:
    inputs = ",".join(_letters(labels) for _, labels in terms)
    return torch.einsum(f"{inputs}->{_letters(output)}", *(x for x, _ in terms))


def _letters(labels: Sequence[int]) -> str:
    return "".join([chr(97 + k if k < 26 else 39 + k) for k in labels])


@lru_cache(maxsize=1024)
def contraction_order(
    terms: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...], output: tuple[int, ...]
) -> list[tuple[int, ...]]:
    """Which terms to contract at each step; a step's result goes last. A term is given as its
    labels and its shape."""
    import opt_einsum

    equation = f"{','.join(_letters(labels) for labels, _ in terms)}->{_letters(output)}"
    return list(opt_einsum.contract_path(equation, *(s for _, s in terms), shapes=True)[0])
