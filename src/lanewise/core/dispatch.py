"""The one point through which every torch call on lanes passes."""

from __future__ import annotations

from contextlib import nullcontext
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lanewise.core import stand_in
from lanewise.core.agreement import refuse_batching
from lanewise.core.aten_door import belongs_to_transform, leave_to_the_loop, step_aside
from lanewise.core.composites import opened
from lanewise.core.registry import Op, known_op, op_of
from lanewise.core.scope import Scope, ambient, current_scope
from lanewise.core.stand_in import StandIn
from lanewise.core.tensor import Tensor
from lanewise.core.torch_private import (
    count_dispatch_modes,
    count_function_modes,
    function_modes,
    functorch_level,
    overrides_functions,
    sets_default_device,
    transforms_are_running,
)
from lanewise.core.trees import arguments_in

_all_ordinary = frozenset(
    {Tensor, torch.Tensor, torch.nn.Parameter, int, float, bool, type(None)}
).issuperset
_NO_MODE = nullcontext()
_ACCUMULATING_IN_OUT = frozenset("sum nansum mean prod cumsum cumprod".split())


def dispatch(func: Any, args: tuple, kwargs: dict[str, Any], mode: Any = _NO_MODE) -> Any:
    """``mode`` brought the call. Torch has taken it off, but it must catch the calls that this one
    is rewritten as."""
    op = known_op(func) or op_of(func)
    if transforms_are_running():
        if belongs_to_transform(args, kwargs):
            with mode:
                return step_aside(op, func, args, kwargs)
    elif op.shortcut and not kwargs and not (scope := current_scope()).interpreter.recording:
        if (result := op.shortcut(scope, func, args)) is not None:
            return result
    if op.lower or kwargs or type(func) is FunctionType or not _all_ordinary(map(type, args)):
        kwargs = kwargs.copy() if "out" in kwargs else kwargs
        with mode:
            result = _lowered(op, func, args, kwargs)
        if result is not NotImplemented:
            return result
    return current_scope().interpreter.call(op, func, args, kwargs)


Tensor._dispatch = StandIn._dispatch = staticmethod(dispatch)


def _lowered(op: Op, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if op.primitive:
        return NotImplemented
    leaves = arguments_in((args, kwargs))
    if not _all_ordinary(map(type, leaves)):
        if stand_ins := [arg for arg in leaves if isinstance(arg, StandIn)]:
            for kind, lower in reversed(stand_in.lowerings):
                if any(isinstance(arg, kind) for arg in stand_ins):
                    return lower(op, func, args, kwargs)
        _check_subclasses(leaves)
    if (out := kwargs.pop("out", None)) is not None:  # rules do not take it, not even as None
        return _into(out, op, func, args, kwargs)
    if kwargs.get("requires_grad") and not op.writes:
        return func(*args, **{**kwargs, "requires_grad": False}).requires_grad_()
    if kwargs.get("inplace"):
        # On a clone, since the gradient may need the input that is about to be overwritten.
        return args[0].copy_(func(args[0].clone(), *args[1:], **{**kwargs, "inplace": False}))
    if op.lower is not None and (result := op.lower(func, *args, **kwargs)) is not NotImplemented:
        return result
    if type(func) is FunctionType and (body := opened(func)):
        return body(*args, **kwargs)
    return NotImplemented


def _check_subclasses(leaves: list[Any]) -> None:
    """Rules run with torch functions off, so a subclass would not see its calls."""
    for leaf in leaves:
        is_foreign = isinstance(leaf, torch.Tensor) and not isinstance(leaf, Tensor)
        if is_foreign and overrides_functions(type(leaf)):
            if current_scope().lane_dims() or any(type(x) is Tensor and x.dims for x in leaves):
                refuse_batching(
                    f"a {type(leaf).__name__} has its own __torch_function__; use a plain tensor"
                )


def _into(out: Any, op: Op, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if op.name in _ACCUMULATING_IN_OUT and kwargs.get("dtype") is None:
        kwargs["dtype"] = out.dtype
    result = func(*args, **kwargs)
    for target, value in zip(arguments_in(out), arguments_in(result), strict=True):
        if not torch.can_cast(value.dtype, target.dtype):
            raise RuntimeError(f"a result of {value.dtype} cannot go to an out of {target.dtype}")
        if target.shape == value.shape:
            target.copy_(value)
        elif isinstance(target, Tensor) and isinstance(value, Tensor):
            target._become(value.to(target.dtype))  # type: ignore[arg-type]
        else:
            target.resize_(value.shape).copy_(value)
    return out


class _Catcher(TorchFunctionMode):
    """Brings calls with no batched argument, such as draws and ``torch.zeros``, to dispatch."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return dispatch(func, args, kwargs or {}, self)


def has_foreign_modes() -> bool:
    """Whether a mode is on that may change what any torch call does."""
    if not count_function_modes():
        return count_dispatch_modes() > 0
    known = (isinstance(mode, _Catcher) or sets_default_device(mode) for mode in function_modes())
    return count_dispatch_modes() > 0 or not all(known)


class entering:
    """Runs a block in a changed copy of the current scope, one that catches every torch call."""

    __slots__ = ("_mode", "_scope", "_token")

    def __init__(self, **changes: Any) -> None:
        outer, level = current_scope(), functorch_level()
        if level > outer.functorch_level:
            leave_to_the_loop("a vmap or a branch starts")
        self._scope = outer.changed(catching=True, functorch_level=level, **changes)

    def __enter__(self) -> Scope:
        self._token = ambient.set(self._scope)
        caught = _Catcher in map(type, function_modes())
        self._mode = None if caught else _Catcher().__enter__()
        return self._scope

    def __exit__(self, *details: Any) -> None:
        if self._mode is not None:
            self._mode.__exit__(*details)
        ambient.reset(self._token)
