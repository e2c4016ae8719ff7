"""ATen ops that ``torch.vmap`` cannot batch for us, as ``torch.func`` transforms send them."""

from typing import Any

import torch

from lanewise.core.batched import Batched
from lanewise.core.primitives import agreed
from lanewise.core.registry import lowering, op_named, op_of, rule
from lanewise.core.scope import current_scope
from lanewise.core.tensor import Tensor
from lanewise.core.torch_private import forward_mode_is_on, transforms_are_running
from lanewise.ops.random import IN_PLACE_DRAWS, sampled

aten = torch.ops.aten


def _call(func: Any, *args: Any) -> Any:
    return current_scope().interpreter.call(op_of(func), func, args, {})


@lowering("aten._local_scalar_dense")
def _item(_: Any, tensor: torch.Tensor) -> Any:
    return agreed(tensor).item()


@lowering("aten.equal")
def _equal(_: Any, one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and _item(None, _call(torch.all, _call(torch.eq, one, other)))


@lowering("aten.detach")
def _detach(func: Any, tensor: Tensor) -> Any:
    """Autograd copies a saved output this way, and then gives the copy its node."""
    copy = _call(func, tensor)
    if isinstance(copy, Tensor) and not copy._applications:
        copy._applications, copy._stamp = (None,), -1
    return copy


@lowering("aten.squeeze_", "aten.unsqueeze_", "aten.transpose_", "aten.t_")
def _of_metadata_alone(func: Any, tensor: Tensor, *args: Any) -> Any:
    name = op_of(func).name.removeprefix("aten.").removesuffix("_")
    tensor._become(_call(getattr(torch.Tensor, name), tensor, *args))
    return tensor


@lowering("prims.add", "prims.sub", "prims.mul", "prims.div")
def _of_zero_tangent(func: Any, *args: Any) -> Any:
    """Forward mode calls these only to find the shape of a tangent that it knows to be zero."""
    if not transforms_are_running() and not forward_mode_is_on():
        return NotImplemented
    blanks = (
        torch.empty(x.shape, dtype=x.dtype, device="meta") if torch.is_tensor(x) else x
        for x in args
    )
    return func(*blanks)


@rule("aten.detach", "aten.alias")
def _alias(func: Any, value: Batched) -> Batched:
    return Batched(func(value.data), value.dims)


@lowering(*(f"aten.{name}" for name in IN_PLACE_DRAWS))
def _draw_in_place(func: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], torch.Tensor):
        chances = _call(torch.Tensor.expand, args[0], tensor.shape)
        return _call(torch.Tensor.copy_, tensor, _call(torch.bernoulli, chances))
    return _call(torch.Tensor.copy_, tensor, sampled(tensor, func, *args, **kwargs))


op_named("aten.nonzero").rule = op_named("nonzero").rule
