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
from lanewise.core.reading import tensor_of
from lanewise.core.registry import Op, op_of
from lanewise.core.scope import current_scope
from lanewise.core.stand_in import StandIn
from lanewise.core.strides import indexed_order, is_dense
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

_NORMS = ("aten.native_batch_norm", "aten.cudnn_batch_norm")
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
        if op.name in _NORMS and args[5] and args[3] is not None:
            leave_to_the_loop("running statistics are updated")
        if op.writes and not isinstance(args[0], Tensor):
            leave_to_the_loop("lanes write to a new tensor")
        result = op.lower(func, *args, **kwargs) if op.lower else NotImplemented
        if result is NotImplemented:
            result = current_scope().interpreter.call(op, func, args, kwargs)
        if op.name == "aten.index":
            return _laid_out(result, _order_after_indexing(result, *args))
        if not func.is_view:
            return result if op.writes else map_arguments(_laid_out, result)
        likes = iter(arguments_in(func(*map_arguments(_blank, args), **kwargs)))
        return map_arguments(lambda view: _without_history(view, next(likes)), result)


def _laid_out(result: Any, order: list[int] | None = None) -> Any:
    """Torch's own ``reshape`` asks the wrapper whether to copy, so it must be as in a loop."""
    if not isinstance(result, Tensor) or result._views or type(result._value) is not Batched:
        return result
    value = result._value if order is None else result._value.in_order(order)
    if not (value.data.is_contiguous() or is_dense(value.shape, value.strides)):
        value = value.packed()
    return result if value is result._value else tensor_of(value)


def _order_after_indexing(result: Any, source: torch.Tensor, indices: list) -> list[int]:
    indexed = [axis for axis, index in enumerate(indices) if index is not None]
    if any(indices[axis].dtype in (torch.bool, torch.uint8) for axis in indexed):
        return list(range(result.ndim))
    kept = [stride for axis, stride in enumerate(source.stride()) if axis not in indexed]
    first = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    return indexed_order(result.shape, kept, first)


def _blank(arg: Any) -> Any:
    """A tensor without data that lies in its storage as a wrapper does."""
    if not isinstance(arg, Tensor):
        return arg
    strides, offset = arg.stride(), arg.storage_offset()
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(arg.shape, strides, strict=True))
    memory = torch.empty(offset + span, dtype=arg.dtype, device="meta")
    return memory.as_strided(arg.shape, strides, offset)


def _holds_a_wrapper(leaf: Any) -> bool:
    value = leaf._cell.value if isinstance(leaf, Tensor) else None
    return type(value) is Batched and is_wrapped(value.data)


def _without_history(result: Any, like: torch.Tensor) -> Any:
    """Autograd is about to make the wrapper a view, and refuses one that it already knows. After
    a write it finds the view's gradient by strides and offset, which ``like`` gives."""
    if not isinstance(result, Tensor):
        return result
    value = result._value
    place = like.stride(), like.storage_offset()
    twin = make_wrapper(Tensor, value.shape, *place, dtype=value.dtype, device=value.device)
    for name in Tensor.__slots__:
        setattr(twin, name, getattr(result, name))
    return twin
