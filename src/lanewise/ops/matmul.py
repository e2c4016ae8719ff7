"""Matrix products. An operand that lanes share is never copied for each of them."""

from typing import Any

import torch
import torch.nn.functional as F

from lanewise.core.batched import Batched, as_batched, dims_of
from lanewise.core.registry import lowering, op_of, rule
from lanewise.ops.contraction import Term, contract, without_autocast
from lanewise.ops.layout import Value
from lanewise.ops.promotion import is_inexact
from lanewise.ops.shared_weights import linear_of_shared, unspread

_RANKS = {"mm": (2, 2), "mv": (2, 1), "dot": (1, 1), "bmm": (3, 3)}


@lowering("mm", "mv", "bmm")
def _of_fixed_ranks(func: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 2 or (args[0].ndim, args[1].ndim) != _RANKS[op_of(func).name]:
        return NotImplemented
    if args[0].shape[:-2] != args[1].shape[:-2] or args[0].layout is not torch.strided:
        return NotImplemented
    return torch.matmul(*args)


@rule("dot", fresh=True)
def _dot(_: Any, input: Value, tensor: Value) -> Any:
    if input.ndim != 1 or input.shape != tensor.shape or input.dtype != tensor.dtype:
        return NotImplemented
    with without_autocast(input.device):
        return matmul(None, input, tensor)


@lowering("addmm", "addmv", "baddbmm", "addbmm")
def _with_addend(func: Any, *args: Any, beta: Any = 1, alpha: Any = 1, **kwargs: Any) -> Any:
    if kwargs or len(args) != 3 or beta == 0 or alpha == 0:
        return NotImplemented
    addend, left, right = args
    if not is_inexact(left.dtype):
        alpha, beta = int(alpha), int(beta)  # torch gives them the type of the operands
    name = op_of(func).name
    product: Any = {"addmm": torch.mm, "addmv": torch.mv}.get(name, torch.bmm)
    result = product(left, right)
    if name == "addbmm":
        result = result.sum(0, dtype=result.dtype)
    addend = addend.expand(result.shape).to(result.dtype)
    return (result if alpha == 1 else result * alpha) + (addend if beta == 1 else addend * beta)


@lowering("outer", "ger")
def _outer(_: Any, input: torch.Tensor, vec2: torch.Tensor) -> Any:
    return input[:, None] * vec2 if input.ndim == vec2.ndim == 1 else NotImplemented


@rule("matmul", "__matmul__", "linalg_matmul", fresh=True)
def matmul(_: Any, input: Value, other: Value) -> Any:
    left, right = as_batched(input), as_batched(other)
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[-min(right.ndim, 2)]:
        raise RuntimeError(
            f"matrices of shapes {tuple(left.shape)} and {tuple(right.shape)} cannot be multiplied"
        )
    if left.data.layout is not torch.strided or right.data.layout is not torch.strided:
        return NotImplemented
    if not right.dims and right.ndim <= 2:
        return Batched(left.data @ right.data, left.dims)
    if not left.dims and left.ndim <= 2 and right.ndim == 1:
        return Batched(right.data @ left.data.t(), right.dims)
    if right.ndim == 2 and left.dims and unspread(right) is not None:
        return linear_of_shared(left, Batched(right.data.mT, right.dims))
    if left.ndim == 2 and right.ndim == 1 and right.dims and unspread(left) is not None:
        return linear_of_shared(right, left)
    dims, rank = dims_of((left, right)), max(left.ndim, right.ndim, 2)
    if len(left.dims) < len(dims) or len(right.dims) < len(dims):
        return _by_contraction(left, right, rank)
    rows = left if left.ndim > 1 else Batched(left.data.unsqueeze(-2), left.dims)
    columns = right if right.ndim > 1 else Batched(right.data.unsqueeze(-1), right.dims)
    data = rows.aligned(dims, rank) @ columns.aligned(dims, rank)
    data = data if left.ndim > 1 else data.squeeze(-2)
    return Batched(data if right.ndim > 1 else data.squeeze(-1), dims)


def _by_contraction(left: Batched, right: Batched, rank: int) -> Batched:
    """Broadcasting would copy each operand along the dims that it lacks."""

    def term(value: Batched, matrix: list[str]) -> Term:
        batch = range(rank - value.ndim, rank - 2)
        return value.data, [*value.dims, *batch, *(matrix if value.ndim > 1 else ["inner"])]

    dims = dims_of((left, right))
    outer = ["row"] * (left.ndim > 1) + ["column"] * (right.ndim > 1)
    terms = [term(left, ["row", "inner"]), term(right, ["inner", "column"])]
    return Batched(contract(terms, [*dims, *range(rank - 2), *outer]), dims)


@rule("linear", fresh=True)
def _linear(_: Any, input: Value, weight: Value, bias: Value | None = None) -> Any:
    if not input.ndim or weight.ndim != 2:
        return NotImplemented
    if isinstance(input, Batched) and not dims_of((weight, bias)):
        return Batched(F.linear(input.data, weight, bias), input.dims)  # type: ignore[arg-type]
    weights = as_batched(weight)
    result = matmul(None, input, Batched(weights.data.mT, weights.dims))
    if bias is None:
        return result
    dims = dims_of((result, as_batched(bias)))
    addend = as_batched(bias).aligned(dims, result.ndim)
    if torch.is_autocast_enabled(result.device.type):
        addend = addend.to(result.dtype)
    return Batched(result.aligned(dims) + addend, dims)


@rule("einsum")
def _einsum(_: Any, equation: str, operands: Any, *, path: Any = None) -> Any:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        letters = sorted(k for k in set(inputs) if k.isalpha() and inputs.count(k) == 1)
        output = "..." * ("..." in inputs) + "".join(letters)
    values, dims = list(map(as_batched, operands)), dims_of(operands)
    spare = (k for k in "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz" if k not in equation)
    letter = dict(zip(dims, spare, strict=False))
    if inputs.count(",") + 1 != len(values) or len(letter) < len(dims):
        return NotImplemented
    terms = [
        "".join(letter[dim] for dim in value.dims) + term
        for value, term in zip(values, inputs.split(","), strict=True)
    ]
    batched = f"{','.join(terms)}->{''.join(letter.values())}{output}"
    return Batched(torch.einsum(batched, *(value.data for value in values)), dims)
