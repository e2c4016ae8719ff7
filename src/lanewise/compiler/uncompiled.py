"""The eager path of a compiled function, and when a call must take it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lanewise.control.eager import Eager
from lanewise.control.structured import prepared
from lanewise.control.structured.decorator import run_rewritten
from lanewise.core.dispatch import has_foreign_modes
from lanewise.core.scope import Scope, ambient, current_scope
from lanewise.core.torch_private import forward_mode_is_on, jit_is_tracing, transforms_are_running


class _Rewriting(Eager):
    """Applies ``@structured`` wherever the tracer would."""

    def prepare(self, fn: Any) -> Any:
        return prepared(fn)


_REWRITING = _Rewriting()


def run_eagerly(fn: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    token = ambient.set(current_scope().changed(interpreter=_REWRITING))
    try:
        return run_rewritten(prepared(fn), args, kwargs)
    finally:
        ambient.reset(token)


def obstacle_in(scope: Scope) -> str | None:
    """Why no graph can stand for a call that is made here."""
    if transforms_are_running() or forward_mode_is_on():
        return "kernels cannot run under torch.func or forward-mode AD; use lw.grad or backward()"
    if jit_is_tracing():
        return "torch.jit.trace cannot record kernels; use lw.trace(fn)(*args).to_fx()"
    if has_foreign_modes():
        return "a torch function or dispatch mode must see each call; leave the mode first"
    if scope.lanes is not None and any(dim._frame is None for dim in scope.lanes.roots):
        return "it is called in a branch on dims; compile the function that holds the branch"
    return None
