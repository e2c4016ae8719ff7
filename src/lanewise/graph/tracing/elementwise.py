"""Records pointwise calls under their IR names, with every promotion as a cast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lanewise.core.errors import Untraceable
from lanewise.core.torch_private import SPLITS_TIES
from lanewise.graph.ir import Node
from lanewise.graph.pointwise import COMPARISONS, POINTWISE, PREDICATES
from lanewise.graph.tracing.probing import is_dense, probe
from lanewise.graph.tracing.site import RULES, Site, on_device, records
from lanewise.ops.layout import broadcast
from lanewise.ops.promotion import python_type_of, result_dtype

_SPELLINGS = {
    **{name: name for name in POINTWISE},
    **{f"special_{name}": name for name in POINTWISE},
    **{f"arc{name[1:]}": name for name in "asin acos atan atan2 asinh acosh atanh".split()},
    **{f"__{name}__": name for name in (*COMPARISONS, "mul", "pow", "neg", "abs")},
    **{
        f"__{side}{name}__": f"bitwise_{name}"
        for name in ("and", "or", "xor")
        for side in ("", "r")
    },
    **dict(
        pair.split("=")
        for pair in """absolute=abs negative=neg fix=trunc multiply=mul __rmul__=mul
        true_divide=div __truediv__=div __div__=div __mod__=remainder __invert__=bitwise_not
        __lshift__=bitwise_left_shift __rshift__=bitwise_right_shift not_equal=ne less=lt
        less_equal=le greater=gt greater_equal=ge special_expit=sigmoid special_gammaln=lgamma
        special_psi=digamma log_sigmoid=logsigmoid sgn=sign""".split()
    ),
}

# The names and defaults of the numbers that follow the tensor.
_SETTINGS: dict[str, dict[str, Any]] = {
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "celu": {"alpha": 1.0},
    "hardshrink": {"lambd": 0.5},
    "softshrink": {"lambd": 0.5},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
    "softplus": {"beta": 1.0, "threshold": 20.0},
}


def _is_operand(value: Any) -> bool:
    return isinstance(value, torch.Tensor | bool | int | float)


def _fits(number: Any, dtype: torch.dtype) -> bool:
    if isinstance(number, torch.Tensor) or dtype == torch.bool:
        return True
    if dtype.is_floating_point:
        return not torch.finfo(dtype).max < abs(number) < float("inf")
    return torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def elementwise(site: Site, op: str, operands: Sequence[Any]) -> Any:
    if not all(map(_is_operand, operands)) or any(s.dtype.is_complex for s in site.symbols):
        return NotImplemented
    try:
        broadcast(tuple(symbol.shape) for symbol in site.symbols)
    except RuntimeError as error:
        raise Untraceable(str(error)) from None
    like = probe(site.call, site.symbols, tiny=all(map(is_dense, site.symbols))).results[0]
    result, device = site.form_of(like)
    promoted = operands[op == "where" :]
    dtype = result_dtype(promoted) if op in PREDICATES else result
    if op.startswith("logical"):
        dtype = torch.bool
    elif dtype.is_floating_point and dtype.itemsize < 4 and op not in (*PREDICATES, "where"):
        # Torch keeps the digits of a number that meets a half-precision tensor.
        if any(not torch.is_tensor(x) or x.dtype != dtype for x in operands):
            dtype = torch.float32
    if not all(_fits(operand, dtype) for operand in promoted):
        return NotImplemented

    def converted(operand: Any, dtype: torch.dtype) -> Node:
        if isinstance(operand, torch.Tensor):
            return on_device(site.builder, site.node(operand, dtype), device)
        return site.builder.constant(python_type_of(dtype)(operand), dtype, device)

    nodes = [converted(x, torch.bool) for x in operands[: op == "where"]]
    nodes += [converted(x, dtype) for x in promoted]
    return site.fresh(site.builder.cast(site.builder.pointwise(op, *nodes), result), like)


def _plain(site: Site, *operands: Any, other: Any = None, exponent: Any = None) -> Any:
    op = _SPELLINGS[site.name]
    operands += tuple(x for x in (other, exponent) if x is not None)
    return (
        elementwise(site, op, operands) if len(operands) == POINTWISE[op].arity else NotImplemented
    )


RULES.update(dict.fromkeys(_SPELLINGS, _plain))


@records(" ".join(_SETTINGS))
def _with_settings(site: Site, input: torch.Tensor, *given: Any, **named: Any) -> Any:
    defaults = _SETTINGS[site.name]
    settings = {**defaults, **dict(zip(defaults, given, strict=False)), **named}
    if max(len(given), len(settings)) > len(defaults) or len(site.tensors) > 1:
        return NotImplemented
    if not input.dtype.is_floating_point:
        return NotImplemented
    return elementwise(site, site.name, [input, *settings.values()])


@records("add __add__ __radd__ sub subtract __sub__ rsub")
def _sum_or_difference(site: Site, input: Any, other: Any, *, alpha: Any = 1) -> Any:
    if alpha != 1:
        if not torch.is_tensor(other) or site.name == "rsub" or other.dtype != input.dtype:
            return NotImplemented
        return site.func(input, other * alpha) if other.dtype.is_floating_point else NotImplemented
    op = "add" if "add" in site.name else "sub"
    return elementwise(site, op, [other, input] if site.name == "rsub" else [input, other])


@records("div divide")
def _quotient(site: Site, input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    op = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}.get(rounding_mode)
    return elementwise(site, op, [input, other]) if op else NotImplemented


@records("clamp clip clamp_min clamp_max")
def _clamp(site: Site, input: torch.Tensor, min: Any = None, max: Any = None) -> Any:
    bounds = [bound for bound in (min, max) if bound is not None]
    op = "clamp" if len(bounds) == 2 else "clamp_max" if min is None else "clamp_min"
    op = site.name if "_" in site.name else op
    if not bounds:
        return NotImplemented
    if SPLITS_TIES and input.requires_grad and not any(map(torch.is_tensor, bounds)):
        # At a bound that is a number, the input gets no share. The IR's ops are those of tensors.
        inside = input < bounds[0] if op == "clamp_max" else input > bounds[0]
        inside = inside & (input < max) if op == "clamp" else inside
        return input.where(inside, getattr(input.detach(), op)(*bounds))
    return elementwise(site, op, [input, *bounds])


@records("gelu")
def _gelu(site: Site, input: torch.Tensor, approximate: str = "none") -> Any:
    return elementwise(site, "gelu_tanh" if approximate == "tanh" else "gelu", [input])


@records("nan_to_num")
def _nan_to_num(
    site: Site, input: torch.Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> Any:
    if not input.dtype.is_floating_point:
        return input.clone()
    largest = torch.finfo(input.dtype).max
    pairs = (nan, 0.0), (posinf, largest), (neginf, -largest)
    return elementwise(site, "nan_to_num", [input, *(b if a is None else a for a, b in pairs)])
