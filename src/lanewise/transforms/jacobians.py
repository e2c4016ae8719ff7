"""Whole Jacobians, as a vmap of products with the rows of an identity matrix."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lanewise.transforms.gradients import ArgNums, Run
from lanewise.transforms.vmap import vmap

Tensors = Sequence[torch.Tensor]


def _blocks(
    product: Callable[[Tensors], Tensors], seeded: Tensors, chunk_size: int | None
) -> list[list[torch.Tensor]]:
    """Block [s][r] has the axes of ``seeded[s]`` and then those of the product's result r."""
    if any(tensor.is_complex() for tensor in seeded):
        raise RuntimeError("a Jacobian needs real tensors; use view_as_real")
    counts = [tensor.numel() for tensor in seeded]
    identity = torch.eye(sum(counts), device=seeded[0].device).split(counts, 1)
    basis = [
        part.to(x.dtype).reshape(sum(counts), *x.shape)
        for part, x in zip(identity, seeded, strict=True)
    ]
    results = [result.split(counts) for result in vmap(product, chunk_size=chunk_size)(basis)]
    return [
        [parts[k].reshape((*x.shape, *parts[k].shape[1:])) for parts in results]
        for k, x in enumerate(seeded)
    ]


def jacrev(
    func: Callable[..., Any],
    argnums: ArgNums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """A function that gives the Jacobian of ``func``, ``chunk_size`` rows at a time.

    Each block has the axes of an output and then those of an input.
    """

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        run = Run(func, args, kwargs, argnums, has_aux)
        rows = _blocks(run.linear.pull, run.linear.outputs, chunk_size)
        result = run.like_output([run.like_primals(row) for row in rows])
        return (result, run.aux) if has_aux else result

    return jacobian


def jacfwd(
    func: Callable[..., Any],
    argnums: ArgNums = 0,
    has_aux: bool = False,
    *,
    randomness: str = "error",
) -> Callable[..., Any]:
    """Like ``jacrev``, but by columns, which is cheaper when there are fewer inputs than outputs.

    ``func`` runs once, so all columns see the same draws whatever ``randomness`` is.
    """

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        run = Run(func, args, kwargs, argnums, has_aux)
        columns = _blocks(run.linear.transposed().pull, run.inputs, None)
        rows = [
            [_output_first(block, x.ndim) for block, x in zip(row, run.inputs, strict=True)]
            for row in zip(*columns, strict=True)
        ]
        result = run.like_output([run.like_primals(row) for row in rows])
        return (result, run.aux) if has_aux else result

    return jacobian


def _output_first(block: torch.Tensor, input_rank: int) -> torch.Tensor:
    return block.permute([*range(input_rank, block.ndim), *range(input_rank)])


def hessian(func: Callable[..., Any], argnums: ArgNums = 0) -> Callable[..., Any]:
    """A function that gives the second derivatives of ``func``."""
    return jacrev(jacrev(func, argnums), argnums)
