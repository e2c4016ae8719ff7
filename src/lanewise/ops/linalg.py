"""Linear algebra, which torch already batches over leading axes."""

from typing import Any

import torch

from lanewise.core.batched import Batched, as_batched, dims_of
from lanewise.core.registry import lowering, op_of, rule
from lanewise.core.trees import map_arguments
from lanewise.ops.layout import Value, any_batched, labelled, lane_axis

_OF_ONE_MATRIX = """cholesky cholesky_ex inv inv_ex det slogdet eig eigvals eigh eigvalsh svd
    svdvals qr matrix_exp matrix_power lu lu_factor lu_factor_ex ldl_factor
    ldl_factor_ex"""
_OLDER_SPELLINGS = "cholesky cholesky_inverse inverse det logdet slogdet pinverse matrix_exp"


@rule(*(f"linalg_{name}" for name in _OF_ONE_MATRIX.split()), *_OLDER_SPELLINGS.split())
def _of_one_matrix(func: Any, *args: Any, **kwargs: Any) -> Any:
    if not args or any_batched(args[1:], kwargs) or args[0].ndim < 2:
        return NotImplemented
    result = func(args[0].data, *args[1:], **kwargs)
    if isinstance(result, torch.Tensor):
        return Batched(result, args[0].dims)
    # Some modes leave a factor out, as a tensor with one empty axis.
    return type(result)([x if x.shape == (0,) else Batched(x, args[0].dims) for x in result])


@rule("linalg_pinv", "linalg_matrix_rank", fresh=True)
def _with_tolerances(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch takes a tolerance for each matrix of a batch."""
    if not args or args[0].ndim < 2:
        return NotImplemented
    dims, rank = dims_of((*args, *kwargs.values())), args[0].ndim - 2
    rest, options = map_arguments(
        lambda x: x.aligned(dims, rank) if isinstance(x, Batched) else x, (args[1:], kwargs)
    )
    return Batched(func(as_batched(args[0]).expanded(dims), *rest, **options), dims)


@rule("linalg_solve", "linalg_solve_triangular", "cholesky_solve", fresh=True)
def _solve(func: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 2 or args[0].ndim < 2:
        return NotImplemented
    matrix, other = map(as_batched, args[:2])
    general = op_of(func).name == "linalg_solve"
    is_vector = general and (other.ndim == 1 or other.shape == matrix.shape[:-1])
    if (is_vector and not kwargs.get("left", True)) or other.ndim + is_vector < 2:
        return NotImplemented
    if is_vector:
        other = Batched(other.data.unsqueeze(-1), other.dims)
    # With equal ranks, torch cannot take the right-hand side for a batch of vectors.
    dims, rank = dims_of((matrix, other)), max(matrix.ndim, other.ndim)
    data = func(matrix.aligned(dims, rank), other.aligned(dims, rank), *args[2:], **kwargs)
    return Batched(data.squeeze(-1) if is_vector else data, dims)


@lowering("cross")
def _cross(_: Any, input: torch.Tensor, other: torch.Tensor, dim: int | None = None) -> Any:
    if dim is None and 3 not in input.shape:
        raise RuntimeError("no dimension of size 3 in input")
    return torch.linalg.cross(input, other, dim=input.shape.index(3) if dim is None else dim)


@rule("linalg_cross", fresh=True)
def _linalg_cross(func: Any, input: Value, other: Value, *, dim: int = -1) -> Any:
    if input.ndim != other.ndim or not input.ndim:
        return NotImplemented
    dims = dims_of((input, other))
    operands = (as_batched(x).aligned(dims) for x in (input, other))
    return labelled(func(*operands, dim=len(dims) + lane_axis(dim, input.ndim)), dims)


@lowering("linalg_norm")
def _norm(
    _: Any, input: Any, ord: Any = None, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    count = input.ndim if dim is None else 1 if isinstance(dim, int) else len(dim)
    if (ord is None and (dim is None or count <= 2)) or (count == 1 and not isinstance(ord, str)):
        return torch.linalg.vector_norm(input, 2 if ord is None else ord, dim, keepdim, **kwargs)
    return NotImplemented


@lowering("trace")
def _trace(_: Any, input: torch.Tensor) -> Any:
    return input.diagonal().sum() if input.ndim == 2 else NotImplemented
