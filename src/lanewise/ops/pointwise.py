"""Ops that treat each element alone: dims are just more axes to broadcast over."""

from typing import Any

import torch

from lanewise.core.batched import Batched, as_batched, dims_of
from lanewise.core.registry import lowering, op_of, rule
from lanewise.core.torch_private import no_torch_function
from lanewise.core.trees import map_arguments
from lanewise.ops.layout import labelled
from lanewise.ops.promotion import NUMBERS, result_device, result_dtype

_UNARY = """abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctanh asin asinh
    atan atanh bitwise_not ceil conj_physical cos cosh deg2rad digamma erf erfc erfinv exp exp2
    expm1 fix floor frac frexp i0 isfinite isinf isnan isneginf isposinf isreal lgamma log log10
    log1p log2 logical_not logit mvlgamma nan_to_num neg negative polygamma rad2deg reciprocal
    round rsqrt sgn sigmoid sign signbit sin sinc sinh sqrt square tan tanh trunc relu relu6 selu
    celu elu gelu silu mish leaky_relu hardtanh hardshrink softshrink hardsigmoid hardswish
    softplus log_sigmoid threshold"""
_BINARY = """add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod
    pow float_power atan2 arctan2 hypot copysign nextafter heaviside logaddexp logaddexp2 xlogy
    maximum minimum fmax fmin gcd lcm igamma igammac clamp clip clamp_min clamp_max lerp addcmul
    addcdiv eq ne lt le gt ge not_equal less less_equal greater greater_equal isclose bitwise_and
    bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"""
_SPECIAL = """airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 chebyshev_polynomial_t
    chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w digamma entr erf erfc
    erfcx erfinv exp2 expit expm1 gammainc gammaincc gammaln hermite_polynomial_h
    hermite_polynomial_he i0 i0e i1 i1e laguerre_polynomial_l legendre_polynomial_p log1p log_ndtr
    logit modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 multigammaln
    ndtr ndtri polygamma psi round scaled_modified_bessel_k0 scaled_modified_bessel_k1
    shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v
    shifted_chebyshev_polynomial_w sinc spherical_bessel_j0 xlog1py xlogy zeta"""
_OPERATORS = "add radd sub mul rmul div truediv mod and rand or ror xor rxor lshift rshift"
_IN_PLACE_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"

# The operands of these are promoted to one dtype.
PROMOTING = frozenset(
    {
        *(f"{_UNARY} {_BINARY}".split()),
        *(f"special_{name}" for name in _SPECIAL.split()),
        *(f"__{name}__" for name in f"{_OPERATORS} eq ne lt le gt ge invert".split()),
    }
)
PROMOTING_IN_PLACE = frozenset(
    {
        *(f"{name}_" for name in f"{_UNARY} {_BINARY}".split()),
        *(f"__i{name}__" for name in _IN_PLACE_OPERATORS.split()),
    }
)
_LOGICAL = ("logical_and", "logical_or", "logical_xor")
_SUBTRACTIONS = ("sub", "subtract", "rsub", "isub")

_TENSORS = (Batched, torch.Tensor)


def _broadcast(func: Any, args: tuple, kwargs: dict[str, Any], tensors: list) -> Any:
    dims, ndim = dims_of(tensors), max(x.ndim for x in tensors)

    def aligned(arg: Any) -> Any:
        return arg.aligned(dims, ndim) if isinstance(arg, Batched) else arg

    return labelled(func(*map(aligned, args), **map_arguments(aligned, kwargs)), dims)


def _tensors_in(args: tuple, kwargs: dict[str, Any]) -> list:
    return [arg for arg in (*args, *kwargs.values()) if isinstance(arg, _TENSORS)]


def _converted(value: Any, dtype: torch.dtype | None, device: torch.device) -> Any:
    """Only a 0-d tensor may change device. One without dims gains an axis, and so its dtype counts
    as much as that of the others."""
    if isinstance(value, Batched):
        return Batched(value.data.to(value.device if value.ndim else device, dtype), value.dims)
    if isinstance(value, torch.Tensor):
        return value.to(value.device if value.ndim else device, dtype)
    return value


@rule(*PROMOTING, fresh=True)
def pointwise(func: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = _tensors_in(args, kwargs)
    first = tensors[0]
    if len(tensors) == 1 and not kwargs and first is args[0]:
        return labelled(func(first.data, *args[1:]), first.dims)
    if _needs_conversion(func, tensors):
        dtype, device = result_dtype(tensors), result_device(tensors)
        args, kwargs = map_arguments(lambda x: _converted(x, dtype, device), (args, kwargs))
    return _broadcast(func, args, kwargs, tensors)


@rule("clamp", "clip", fresh=True)
def _clamp(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch's gradient for two bounds takes the input to be as large as either."""
    dims = dims_of((input, *args, *kwargs.values()))
    return pointwise(func, as_batched(input).leading(dims), *args, **kwargs)


def _needs_conversion(func: Any, tensors: list) -> bool:
    dtype, device = tensors[0].dtype, tensors[0].device
    for other in tensors[1:]:
        if other.dtype != dtype or other.device != device:
            if func.__name__.strip("_") in _SUBTRACTIONS:
                if any(x.dtype is torch.bool for x in tensors):
                    return False  # torch must see that, to refuse it
            return any(isinstance(x, Batched) and not x.ndim for x in tensors)
    return False


def _check_fits(target: Batched, tensors: list) -> None:
    if (widest := max(tensors, key=lambda x: x.ndim)).ndim > target.ndim:
        raise RuntimeError(
            f"output with shape {list(target.shape)} doesn't match the broadcast shape "
            f"{list(widest.shape)}"
        )


@rule(*PROMOTING_IN_PLACE)
def _in_place(func: Any, target: Batched, *args: Any, **kwargs: Any) -> Any:
    tensors = [target, *_tensors_in(args, kwargs)]
    _check_fits(target, tensors)
    if _needs_conversion(func, tensors):
        dtype = result_dtype(tensors)
        args, kwargs = map_arguments(lambda x: _converted(x, dtype, target.device), (args, kwargs))
    return _broadcast(func, (target, *args), kwargs, tensors)


@rule(*_LOGICAL, "complex", "polar", fresh=True)
def _without_promotion(func: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = _tensors_in(args, kwargs)
    device = result_device(tensors)
    args, kwargs = map_arguments(lambda x: _converted(x, None, device), (args, kwargs))
    return _broadcast(func, args, kwargs, tensors)


@rule(*(f"{name}_" for name in _LOGICAL), "copy_", "zero_")
def _in_place_without_promotion(func: Any, target: Batched, *args: Any, **kwargs: Any) -> Any:
    tensors = [target, *_tensors_in(args, kwargs)]
    _check_fits(target, tensors)
    return _broadcast(func, (target, *args), kwargs, tensors)


@lowering("where")
def _spelled_where(func: Any, *args: Any, **kwargs: Any) -> Any:
    if func is torch.Tensor.where:
        tensor, *rest = args
        condition = rest.pop(0) if rest else kwargs.pop("condition")
        return torch.where(condition, tensor, *rest, *kwargs.values())
    if len(args) + len(kwargs) == 1:
        return torch.nonzero(*args, *kwargs.values(), as_tuple=True)
    if kwargs:
        return torch.where(
            *args, *(kwargs[k] for k in ("condition", "input", "other")[len(args) :])
        )
    return NotImplemented


@rule("where", fresh=True)
def _where(func: Any, condition: Any, *sides: Any) -> Any:
    tensors = _tensors_in((condition, *sides), {})
    dtype, device = result_dtype(sides), result_device(tensors)
    operands = _converted(condition, None, device), *(_converted(x, dtype, device) for x in sides)
    return _broadcast(func, operands, {}, tensors)


def _filler(input: torch.Tensor, value: Any) -> torch.Tensor:
    if isinstance(value, NUMBERS):
        return torch.full((), value, dtype=input.dtype, device=input.device)
    if value.ndim:
        raise RuntimeError(f"a fill value must be 0-d, not of shape {tuple(value.shape)}")
    return value.to(input.device, input.dtype)


@lowering("masked_fill")
def _masked_fill(_: Any, input: torch.Tensor, mask: torch.Tensor, value: Any) -> Any:
    return torch.where(mask, _filler(input, value), input)


@lowering("masked_fill_")
def _masked_fill_in_place(_: Any, input: torch.Tensor, mask: torch.Tensor, value: Any) -> Any:
    return input.copy_(input.masked_fill(mask, value))


@lowering("fill_")
def _fill(_: Any, input: torch.Tensor, value: Any) -> Any:
    return input.copy_(_filler(input, value))


@lowering("max", "min")
def _extreme_of_two(func: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    other = args[0] if args else kwargs.get("other")
    if not isinstance(other, torch.Tensor):
        return NotImplemented
    return (torch.maximum if op_of(func).name == "max" else torch.minimum)(input, other)


@lowering("ldexp")
def _ldexp(func: Any, input: torch.Tensor, other: torch.Tensor) -> Any:
    if input.dtype == other.dtype:
        return NotImplemented
    with no_torch_function():  # versions of torch differ on the type
        dtype = func(*(torch.ones([1] * x.ndim, dtype=x.dtype) for x in (input, other))).dtype
    return (input * torch.pow(2.0, other)).to(dtype)
