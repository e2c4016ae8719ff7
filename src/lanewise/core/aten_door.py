"""The way in for ATen calls, which is how ``torch.func`` transforms reach a Tensor they wrapped.

A transform that starts inside a vmap must see each call before we do. So ``__torch_function__``
steps aside, and the call comes back as ATen ops once the transform has taken off its wrappers.
"""

from functools import cache
from types import FunctionType
from typing import Any

import torch

from lanewise.core.agreement import refuse_batching
from lanewise.core.batched import Batched
from lanewise.core.composites import opened
from lanewise.core.errors import Untraceable
from lanewise.core.registry import Op, op_of
from lanewise.core.scope import current_scope
from lanewise.core.stand_in import StandIn
from lanewise.core.tensor import Tensor
from lanewise.core.torch_private import (
    above_autograd,
    functorch_level,
    is_wrapped,
    make_wrapper,
    no_torch_function,
    unwrapped,
)
from lanewise.core.trees import arguments_in, map_arguments

_REMEDY = "use lw.grad and its family, which batch such code"
# A call comes back below the outer transform too, which would then not see it.
_BETWEEN_TWO = f"lanes lie between two torch.func transforms; {_REMEDY}"


def belongs_to_transform(args: tuple, kwargs: dict[str, Any]) -> bool:
    """Ask only while a ``torch.func`` transform is running."""
    scope = current_scope()
    if functorch_level() <= scope.functorch_level:
        return False
    return scope.catching or any(
        type(arg) is torch.Tensor and isinstance(unwrapped(arg), Tensor)
        for arg in arguments_in((args, kwargs))
    )


def leave_to_the_loop(what: str) -> None:
    """For what cannot be batched under a transform. Returns if there are no lanes."""
    if current_scope().lane_dims():
        refuse_batching(f"{what} inside a torch.func transform; {_REMEDY}")


def step_aside(op: Op, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if current_scope().interpreter.recording:
        raise Untraceable(f"a graph cannot hold a torch.func transform; {_REMEDY}")
    if type(func) is FunctionType and "dropout" in op.name and (body := opened(func)):
        return body(*args, **kwargs)
    leaves = arguments_in((args, kwargs))
    if any(isinstance(leaf, StandIn) for leaf in leaves):
        leave_to_the_loop("dims are used")
        raise RuntimeError(f"dims cannot be used here inside a torch.func transform; {_REMEDY}")
    if current_scope().functorch_level:
        refuse_batching(_BETWEEN_TWO)
    hidden = (unwrapped(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor))
    if _draws(op, args) and not any(isinstance(leaf, Tensor) for leaf in hidden):
        leave_to_the_loop(f"{op.name} draws random numbers")
    if op.name in ("tolist", "numpy", "__array__"):
        leave_to_the_loop(f"{op.name} is called")
    with no_torch_function():
        return func(*args, **kwargs)


def _draws(op: Op, args: tuple) -> bool:
    if "dropout" in op.name:
        return all(args[1:3])  # p and train
    return op.random or op.draws_in_place


@cache
def _aten_op(func: Any) -> Op:
    op = op_of(func)
    attention = "attention" in op.name  # tagged for its optional dropout
    op.random = torch.Tag.nondeterministic_seeded in func.tags and not op.writes and not attention
    return op


def dispatch_aten(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    op = _aten_op(func)
    with above_autograd(), no_torch_function():
        if any(map(_holds_a_wrapper, arguments_in((args, kwargs)))):
            refuse_batching(_BETWEEN_TWO)
        if op.writes and not isinstance(args[0], Tensor):
            leave_to_the_loop("lanes write to a new tensor")
        result = op.lower(func, *args, **kwargs) if op.lower else NotImplemented
        if result is NotImplemented:
            result = current_scope().interpreter.call(op, func, args, kwargs)
        return map_arguments(_without_history, result) if func.is_view else result


def _holds_a_wrapper(leaf: Any) -> bool:
    value = leaf._cell.value if isinstance(leaf, Tensor) else None
    return type(value) is Batched and is_wrapped(value.data)


def _without_history(result: Any) -> Any:
    """Autograd is about to make the wrapper a view, and refuses one that it already knows."""
    if not isinstance(result, Tensor):
        return result
    value = result._value
    twin = make_wrapper(Tensor, value.shape, value.strides, dtype=value.dtype, device=value.device)
    for name in Tensor.__slots__:
        setattr(twin, name, getattr(result, name))
    return twin
