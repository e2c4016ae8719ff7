"""Records calls on small operands as the simpler calls they consist of, which kernels can fuse."""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

from lanewise.core.primitives import require, take
from lanewise.core.switches import autocast_state
from lanewise.graph.tracing.reducing import axes_of
from lanewise.graph.tracing.site import Site, records

# Torch's own code is quicker for larger operands.
_LARGEST = 64


def _composes(site: Site, *, floats: bool = True) -> bool:
    """Also has torch check the arguments."""
    dtypes = {symbol.dtype for symbol in site.symbols}
    if floats and (len(dtypes) > 1 or not dtypes <= {torch.float32, torch.float64}):
        return False
    is_small = all(0 < symbol.shape.numel() <= _LARGEST for symbol in site.symbols)
    return is_small and not autocast_state() and bool(site.outcome.results)


@records("linear")
def _linear(site: Site, input: Any, weight: Any, bias: Any = None) -> Any:
    if not _composes(site) or weight.ndim != 2:
        return NotImplemented
    product = input @ weight.T
    return product if bias is None else product + bias


@records("inner vdot linalg_vecdot")
def _inner(site: Site, x: Any, y: Any) -> Any:
    return x @ y if _composes(site) and x.ndim == 1 and x.shape == y.shape else NotImplemented


@records("linalg_cross")
def _cross(site: Site, input: Any, other: Any, *, dim: int = -1) -> Any:
    if not _composes(site):
        return NotImplemented
    a, b = input.unbind(dim), other.unbind(dim)
    return torch.stack([a[k - 2] * b[k - 1] - a[k - 1] * b[k - 2] for k in range(3)], dim)


@records("var std")
def _spread(
    site: Site,
    input: Any,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Any:
    if not _composes(site) or isinstance(dim, bool) or not input.ndim:
        return NotImplemented
    axes = axes_of(input, dim)
    centred = input - input.mean(axes, keepdim=True)
    count = torch.Size(input.shape[axis] for axis in axes).numel()
    freedom = count - (unbiased if correction is None else correction)
    if freedom <= 0:
        return NotImplemented
    if site.name == "var":
        return (centred * centred).sum(axes, keepdim) / freedom
    return torch.linalg.vector_norm(centred, dim=axes, keepdim=keepdim) / freedom**0.5


@records("log_softmax special_log_softmax")
def _log_softmax(site: Site, input: Any, dim: int) -> Any:
    if not _composes(site):
        return NotImplemented
    shifted = input - input.detach().amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@records("cumsum cumprod")
def _running(site: Site, input: Any, dim: int) -> Any:
    if not _composes(site, floats=False) or not input.ndim or input.dtype.itemsize < 4:
        return NotImplemented
    step: Callable[..., Any] = torch.add if site.name == "cumsum" else torch.mul
    parts = input.to(site.form_of(site.like)[0]).unbind(dim)
    return torch.stack(list(accumulate(parts, step)), dim)


@records("addcmul addcdiv")
def _add_scaled(site: Site, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    if not _composes(site):
        return NotImplemented
    scaled = tensor1 if value == 1 else value * tensor1
    return input + (scaled * tensor2 if site.name == "addcmul" else scaled / tensor2)


@records("isclose")
def _is_close(
    site: Site, input: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: Any = 0
) -> Any:
    if not _composes(site):
        return NotImplemented
    error = (input - other).abs()
    close = (input == other) | (error.isfinite() & (error <= atol + (rtol * other).abs()))
    return close | (input.isnan() & other.isnan()) if equal_nan else close


@records("count_nonzero")
def _count_nonzero(site: Site, input: Any, dim: Any = None) -> Any:
    return (input != 0).sum(dim) if _composes(site, floats=False) else NotImplemented


@records("index_select gather")
def _gather(site: Site, input: Any, dim: int, index: Any) -> Any:
    if index.numel() > _LARGEST or input.ndim != 1 or index.ndim != 1 or not site.outcome:
        return NotImplemented
    require((index >= 0).all(), IndexError(f"{site.name} got a negative index"))
    return take(input, index.long())
