"""Sums of products of plain tensors with labelled axes, as matmuls."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import torch

from lanewise.core.torch_private import has_values

Term = tuple[torch.Tensor, Sequence[Hashable]]


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """For a matmul that stands for ops which autocast leaves alone."""
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def contract(terms: Sequence[Term], output: Sequence[Hashable]) -> torch.Tensor:
    """Multiplies the terms and sums over every label that is not in the output."""
    if len(terms) == 2 and (result := _matrix_product(*terms[0], *terms[1], output)) is not None:
        return result
    result = _contract(terms, output)
    sums_early = len(terms) > 2 or not set(terms[0][1]) ^ set(terms[1][1]) <= set(output)
    if sums_early and result.is_floating_point():
        if not (has_values(result) and result.detach().sum().isfinite()):
            # Added, so that the gradient goes through as it would without.
            return result + torch.zeros_like(result).masked_fill(_is_nan(terms, output), torch.nan)
    return result


def _matrix_product(
    a: torch.Tensor,
    of_a: Sequence[Hashable],
    b: torch.Tensor,
    of_b: Sequence[Hashable],
    output: Sequence[Hashable],
) -> torch.Tensor | None:
    """The plainest case, for which einsum would cost more than a small product does."""
    if not len(of_a) == len(of_b) == len(output) == 2:
        return None
    left, right = {of_a[0]: 0, of_a[1]: 1}, {of_b[0]: 0, of_b[1]: 1}
    row, column = left.pop(output[0], None), right.pop(output[1], None)
    if row is None or column is None or left.keys() != right.keys():
        return None
    return torch.mm(a.t() if row else a, b if column else b.t())


def _is_nan(terms: Sequence[Term], output: Sequence[Hashable]) -> torch.Tensor:
    """Where the sum has a NaN term or both infinities, which summing early may have hidden."""

    def count(weight: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """The sum of the weights' products, over the terms with a factor that is not finite."""
        every = [(weight(x.detach()).double(), labels) for x, labels in terms]
        finite = [
            (w * x.isfinite(), labels) for (w, labels), (x, _) in zip(every, terms, strict=True)
        ]
        return _contract(every, output) - _contract(finite, output)

    return count(torch.ones_like) != count(lambda x: x.nan_to_num().sign()).abs()


def _contract(terms: Sequence[Term], output: Sequence[Hashable]) -> torch.Tensor:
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
