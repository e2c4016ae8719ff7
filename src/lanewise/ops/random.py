"""Random draws: one for each lane, unless its vmap has ``randomness="same"``."""

from typing import Any

import torch

from lanewise.core.agreement import refuse_batching
from lanewise.core.batched import Batched, as_batched, dims_of
from lanewise.core.dim import Dim
from lanewise.core.registry import lowering, op_named, op_of, rule
from lanewise.core.scope import current_scope
from lanewise.core.trees import arguments_in, map_arguments
from lanewise.ops.layout import Value, any_batched, folded, sizes_of, unfolded
from lanewise.ops.shapes import listed

Dims = tuple[Dim, ...]

IN_PLACE_DRAWS = (
    "uniform_ normal_ exponential_ cauchy_ log_normal_ geometric_ random_ bernoulli_".split()
)

for _name in """randperm native_dropout feature_dropout alpha_dropout feature_alpha_dropout rrelu
    rrelu_with_noise""".split():
    op_named(_name).random = True


def _own_draws(ambient: Dims, *values: Any) -> Dims:
    dims = dict.fromkeys((*ambient, *dims_of(arguments_in(values))))
    return tuple(dim for dim in dims if not (dim._frame and dim._frame.randomness == "same"))


@rule("rand", "randn", random=True, fresh=True)
def _of_shape(func: Any, dims: Dims, *args: Any, size: Any = None, **kwargs: Any) -> Any:
    shape = listed(args, {}) if size is None else size
    if any_batched(shape):
        return NotImplemented
    return Batched(func((*sizes_of(dims), *shape), **kwargs), dims)


@rule("randint", random=True, fresh=True)
def _randint(func: Any, dims: Dims, *args: Any, **kwargs: Any) -> Any:
    if any_batched(args, kwargs):
        return NotImplemented
    if "size" in kwargs:
        return Batched(func(*args, **{**kwargs, "size": (*sizes_of(dims), *kwargs["size"])}), dims)
    return Batched(func(*args[:-1], (*sizes_of(dims), *args[-1]), **kwargs), dims)


@rule("rand_like", "randn_like", "randint_like", random=True, fresh=True)
def _like(func: Any, ambient: Dims, input: Value, *args: Any, **kwargs: Any) -> Any:
    if any_batched(args, kwargs):
        return NotImplemented
    dims = _own_draws(ambient, input)
    blank = torch.empty((*sizes_of(dims), *input.shape), dtype=input.dtype, device=input.device)
    return Batched(func(blank, *args, **kwargs), dims)


@rule("normal", "bernoulli", "poisson", "binomial", "_standard_gamma", random=True, fresh=True)
def _elementwise(func: Any, ambient: Dims, *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in arguments_in((args, kwargs)) if isinstance(x, Batched | torch.Tensor)]
    dims = _own_draws(ambient, tensors)
    if not tensors:  # normal(mean, std, size)
        return _randint(func, dims, *args, **kwargs)
    if not set(dims).issuperset(dims_of(tensors)):
        return NotImplemented
    rank = max(x.ndim for x in tensors)

    def spread(arg: Any) -> Any:
        if not isinstance(arg, Batched | torch.Tensor):
            return arg
        return as_batched(arg).leading(dims).aligned(dims, rank)

    args, kwargs = map_arguments(spread, (args, kwargs))
    return Batched(func(*args, **kwargs), dims)


@rule("multinomial", "_sample_dirichlet", random=True, fresh=True)
def _by_rows(func: Any, ambient: Dims, input: Value, *args: Any, **kwargs: Any) -> Any:
    dims = _own_draws(ambient, input)
    if any_batched(args, kwargs) or not set(dims).issuperset(dims_of([input])) or not dims:
        return NotImplemented
    if not input.ndim or (input.ndim > 2 and func.__name__ == "multinomial"):
        return NotImplemented
    rows = folded(input, dims, input.ndim - 1)
    return unfolded(func(rows, *args, **kwargs), dims, input.shape[:-1])


def sampled(like: torch.Tensor, method: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """What an in-place draw such as ``uniform_`` would leave in the tensor."""
    return current_scope().interpreter.call(op_of(sampled), sampled, (like, method, *args), kwargs)


@rule(sampled, primitive=True, random=True, fresh=True)
def _sampled(_: Any, ambient: Dims, like: Value, method: Any, *args: Any, **kwargs: Any) -> Any:
    dims = _own_draws(ambient, like)
    blank = torch.empty((*sizes_of(dims), *like.shape), dtype=like.dtype, device=like.device)
    return Batched(method(blank, *args, **kwargs), dims)


@lowering(*IN_PLACE_DRAWS, draws_in_place=True)
def _in_place(func: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    given = (*args, *kwargs.values())
    if func.__name__ == "bernoulli_" and given and isinstance(given[0], torch.Tensor):
        chances = given[0].detach().expand(input.shape)
        return input.copy_(torch.bernoulli(chances, generator=kwargs.get("generator")))
    args, kwargs = map_arguments(lambda x: x.item() if torch.is_tensor(x) else x, (args, kwargs))
    return input.copy_(sampled(input.detach(), func, *args, **kwargs))


@lowering("dropout")
def _dropout(_: Any, input: torch.Tensor, p: Any, train: bool) -> Any:
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not train or p == 0:
        return input
    if p == 1:
        return input * 0
    return input * (sampled(input.detach(), torch.Tensor.bernoulli_, 1 - float(p)) / (1 - p))


@lowering("feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def _other_dropout(_: Any, input: torch.Tensor, p: float, train: bool) -> Any:
    return NotImplemented if train and p != 0 else input


@lowering("rrelu")
def _rrelu(
    _: Any,
    input: torch.Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Any = None,
) -> Any:
    if not training:
        return torch.nn.functional.leaky_relu(input, (lower + upper) / 2)
    slopes = sampled(input.detach(), torch.Tensor.uniform_, lower, upper, generator=generator)
    return torch.where(input <= 0, input * slopes, input)


@lowering(*(f"torch.nn.init.{name}_" for name in ("uniform", "normal", "kaiming_uniform")))
def _initializer(func: Any, *args: Any, **kwargs: Any) -> Any:
    scope = current_scope()
    if scope.interpreter.recording or scope.lane_dims():
        refuse_batching(
            f"nn.init.{func.__name__} has no batched form; draw with torch.rand or torch.randn"
        )
    return NotImplemented
