"""Records calls that make tensors from nothing: constants and random draws."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lanewise.core.dim import Dim
from lanewise.core.draws import dims_drawn_along
from lanewise.core.primitives import require
from lanewise.core.registry import name_of
from lanewise.core.scope import current_scope
from lanewise.core.torch_private import no_torch_function
from lanewise.graph.build import union
from lanewise.graph.ir import Type
from lanewise.graph.rewrite.algebra import nested
from lanewise.graph.tracing.site import Site, records
from lanewise.ops.random import sampled

# A larger tensor is made anew by each run, unless all its elements are the same.
_LARGEST_LISTED = 64


@records(
    " ".join(f"{name} {name}_like new_{name}" for name in ("zeros", "ones", "full", "empty"))
    + " tensor as_tensor asarray scalar_tensor arange linspace logspace eye"
)
def _constant(site: Site, *args: Any, **kwargs: Any) -> Any:
    is_modelled = site.name.endswith("_like") or site.name.startswith("new_")
    if len(site.tensors) != is_modelled:
        return NotImplemented
    like = site.like
    with no_torch_function():
        if like.layout is not torch.strided or like.is_meta:
            return NotImplemented
        if "empty" in site.name:
            like.zero_()
        if any(word in site.name for word in ("zeros", "ones", "full", "empty")):
            value = like[(0,) * like.ndim].item() if like.numel() else 0
        elif 0 < like.numel() <= _LARGEST_LISTED:
            value = nested(like.tolist())
        else:
            return NotImplemented
        node = site.builder.constant(value, like.dtype, like.device, tuple(like.shape))
        return site.store.fresh(site.store.symbol(node, site.dims, strides=like.stride()))


def drawing_dims(site: Site) -> tuple[Dim, ...]:
    """The dims whose lanes each get a draw of their own."""
    dims = union([dims_drawn_along(current_scope(), site.name), site.store.block.dims, site.dims])
    return tuple(dim for dim in dims if not (dim._frame and dim._frame.randomness == "same"))


@contextmanager
def without_draws(site: Site) -> Iterator[None]:
    """A probe must not use up the user's random numbers."""
    given = [x for x in (*site.args, *site.kwargs.values()) if isinstance(x, torch.Generator)]
    generators = [torch.default_generator, *given, *torch.cuda.default_generators]
    with no_torch_function():
        states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        with no_torch_function():
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


def _draw(site: Site, distribution: str, like: Any, dtype: torch.dtype | None = None) -> Any:
    own, device = site.form_of(like)
    kind = Type(drawing_dims(site), site.shape_of(like), dtype or own, device)
    return site.store.fresh(site.store.symbol(site.builder.random(distribution, kind)))


def _blank_draw(site: Site) -> torch.Tensor | None:
    """The result for a blank lane, or None if the draw is better left to torch."""
    if site.kwargs.get("generator") is not None:
        return None
    with without_draws(site):
        like = site.like
    return None if site.form_of(like)[0].is_complex or site.form_of(like)[0] in _HALVES else like


_HALVES = (torch.float16, torch.bfloat16)


@records("rand rand_like randn randn_like")
def _standard(site: Site, *args: Any, **kwargs: Any) -> Any:
    if len(site.tensors) != site.name.endswith("_like") or (like := _blank_draw(site)) is None:
        return NotImplemented
    return _draw(site, "normal" if "randn" in site.name else "uniform", like)


@records("randint")
def _whole_numbers(site: Site, *args: Any, **kwargs: Any) -> Any:
    bounds = [arg for arg in args if isinstance(arg, int)]
    if site.tensors or not bounds or "high" in kwargs or (like := _blank_draw(site)) is None:
        return NotImplemented
    low, high = [0, *bounds][-2:]
    if high - low > 1 << 24:  # so that 53 random bits leave no bias that anyone could measure
        return NotImplemented
    fraction = _draw(site, "uniform", like, torch.float64)
    return ((fraction * (high - low)).long() + low).to(site.form_of(like)[0])


@records("normal")
def _normal(site: Site, mean: Any, std: Any = 1.0, size: Any = None, **kwargs: Any) -> Any:
    if (like := _blank_draw(site)) is None:
        return NotImplemented
    if torch.is_tensor(std):
        require((std >= 0).all(), RuntimeError("normal expects all elements of std >= 0.0"))
    return (_draw(site, "normal", like) * std + mean).detach().to(site.form_of(like)[0])


@records("bernoulli")
def _bernoulli(site: Site, input: torch.Tensor, *, generator: None = None) -> Any:
    if (like := _blank_draw(site)) is None:
        return NotImplemented
    is_valid = ((input >= 0) & (input <= 1)).all()
    require(is_valid, RuntimeError("bernoulli expects all probabilities in [0, 1]"))
    return (_draw(site, "uniform", like) < input).to(input.dtype)


@records(name_of(sampled))
def _in_place(site: Site, like: Any, method: Any, *args: Any, generator: Any = None) -> Any:
    name = method.__name__
    if generator is not None or like.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    if name not in ("uniform_", "normal_", "bernoulli_", "exponential_"):
        return NotImplemented
    draw = _draw(site, "normal" if name == "normal_" else "uniform", _blank_draw(site))
    if name == "bernoulli_":
        return (draw < (*args, 0.5)[0]).to(like.dtype)
    if name == "exponential_":
        return (-draw).log1p() / -(*args, 1.0)[0]
    first, second = (*args, 0.0)[0], args[1] if len(args) > 1 else 1.0
    return draw * (second if name == "normal_" else second - first) + first
