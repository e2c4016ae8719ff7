"""Products that are put off, so that a sum over them can be a matmul."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch

from lanewise.core.batched import Batched, as_batched
from lanewise.core.dim import Dim
from lanewise.core.lanes import recording_grad
from lanewise.core.registry import rule
from lanewise.core.torch_private import any_autocast_is_on
from lanewise.ops.contraction import Term, contract, without_autocast
from lanewise.ops.layout import broadcast
from lanewise.ops.pointwise import pointwise
from lanewise.ops.promotion import is_inexact

MAX_FACTORS = 12


class Product(Batched):
    """``scale`` times the factors. They are copies, so a later write or grad mode is not seen."""

    __slots__ = ("_data", "_shape", "factors", "scale")

    def __init__(self, factors: list[Batched], scale: float, shape: torch.Size) -> None:
        self.factors, self.scale, self._shape = factors, scale, shape
        self.dims = tuple({dim: None for factor in factors for dim in factor.dims})
        self._data: torch.Tensor | None = None

    @property
    def pending(self) -> bool:
        return self._data is None

    @property
    def data(self) -> torch.Tensor:  # type: ignore[override]
        if self._data is None:
            with recording_grad():
                data = reduce(torch.mul, (x.aligned(self.dims, self.ndim) for x in self.factors))
                self._data = (data if self.scale == 1 else data * self.scale).contiguous()
        return self._data

    @property
    def shape(self) -> torch.Size:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.factors[0].data.dtype

    @property
    def device(self) -> torch.device:
        return self.factors[0].data.device

    @property
    def requires_grad(self) -> bool:
        if self._data is not None:
            return self._data.requires_grad
        return any(factor.data.requires_grad for factor in self.factors)

    @property
    def strides(self) -> tuple[int, ...]:
        if not self._shape:
            return ()
        return tuple(math.prod(self._shape[axis + 1 :]) for axis in range(self.ndim))

    def summed(self, axes: Sequence[Dim | int]) -> Batched:
        """The sum over some dims and non-negative positional axes."""
        labels: dict[Any, None] = dict.fromkeys((*self.dims, *range(len(self._shape))))
        count = len(self.dims)
        for axis in axes:
            del labels[axis]
            count -= type(axis) is Dim
        output, terms = tuple(labels), list(map(self._term, self.factors))
        if any_autocast_is_on():
            with without_autocast(self.device):
                data = contract(terms, output)
        else:
            data = contract(terms, output)
        return Batched(data if self.scale == 1 else data * self.scale, output[:count])

    def _term(self, factor: Batched) -> Term:
        """The factor with a label for each axis, less those along which it is broadcast."""
        if not self._shape:
            return factor.data, factor.dims
        count, first = len(factor.dims), self.ndim - factor.ndim
        stretched = [k for k, size in enumerate(factor.shape) if size != self._shape[first + k]]
        data = factor.data.squeeze([count + k for k in stretched]) if stretched else factor.data
        return data, [*factor.dims, *(first + k for k in range(factor.ndim) if k not in stretched)]


def is_pending(value: Any) -> bool:
    return type(value) is Product and value._data is None


def _factors_of(value: Batched) -> tuple[list[Batched], float]:
    if type(value) is not Product or not value.pending:
        return [Batched(value.data.clone(), value.dims)], 1
    if torch.is_grad_enabled():
        return value.factors, value.scale
    return [Batched(x.data.detach(), x.dims) for x in value.factors], value.scale


def _scaled(product: Any, number: Any, *, divide: bool) -> Product | None:
    # With any other number, scaling the sum would move a NaN or an overflow.
    if not is_pending(product) or type(number) not in (int, float) or not 1e-6 < abs(number) < 1e6:
        return None
    factors, scale = _factors_of(product)
    return Product(factors, scale / number if divide else scale * number, product.shape)


def deferred(left: Batched, right: Batched) -> Product | None:
    """The product, if it would be larger than its factors and a matmul could sum it."""
    if not (is_pending(left) or is_pending(right)):
        count = len({*left.dims, *right.dims})
        if count == len(left.dims) or count == len(right.dims):
            return None
    if (dtype := left.dtype) is not right.dtype or left.device != right.device:
        return None
    if not is_inexact(dtype):
        return None
    if (shape := left.shape) != right.shape:
        shape = torch.Size(broadcast([shape, right.shape]))
    (factors, scale), (more, more_scale) = _factors_of(left), _factors_of(right)
    if len(factors) + len(more) > MAX_FACTORS or not (
        factors[0].data.numel() and more[0].data.numel()
    ):
        return None
    return Product(factors + more, scale * more_scale, shape)


@rule("mul", "multiply", "__mul__", "__rmul__", fresh=True)
def _multiply(func: Any, *args: Any, **kwargs: Any) -> Any:
    product = None
    if not kwargs and all(isinstance(arg, Batched | torch.Tensor) for arg in args):
        product = deferred(*map(as_batched, args))
    elif not kwargs:
        product = _scaled(*args, divide=False) or _scaled(*args[::-1], divide=False)
    return product or pointwise(func, *args, **kwargs)


@rule("div", "divide", "true_divide", "__truediv__", fresh=True)
def _divide(func: Any, *args: Any, **kwargs: Any) -> Any:
    product = None if kwargs else _scaled(*args, divide=True)
    return product or pointwise(func, *args, **kwargs)
