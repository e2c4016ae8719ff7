"""From a Tensor to its value in the live lanes, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lanewise.core.agreement import regroup
from lanewise.core.batched import Batched, as_batched, dims_of
from lanewise.core.cell import BASE, Cell, View
from lanewise.core.lanes import Lanes, recording_grad
from lanewise.core.registry import Op
from lanewise.core.scope import Scope, current_scope
from lanewise.core.strides import is_dense
from lanewise.core.tensor import Tensor, make_tensor
from lanewise.core.torch_private import no_torch_function
from lanewise.core.trees import arguments_in, map_arguments

on_reading_marked: Any = None  # set by custom_functions


def value_of(tensor: torch.Tensor) -> Batched:
    """The live lanes of any tensor. Use its data with torch functions disabled."""
    if not isinstance(tensor, Tensor):
        return Batched(tensor, ())
    with no_torch_function():
        return read(tensor, current_scope().lanes)


def tensor_of(value: Batched) -> torch.Tensor:
    """A tensor that owns a value of the live lanes; a plain one if it needs to be no more."""
    with no_torch_function():
        return own(value, current_scope())


def settled(tensor: Tensor) -> Tensor:
    """Gives an autograd.Function's output its history now, before its lanes or its vmap end."""
    if tensor._applications:
        with no_torch_function():
            read(tensor, tensor._lanes)
    return tensor


def released(leaf: Any) -> Any:
    """A plain tensor for a Tensor without dims, once nothing could give it any."""
    if not isinstance(leaf, Tensor) or current_scope().catching:
        return leaf
    value = value_of(leaf)
    return leaf if value.dims else value.data


def own(value: Batched, scope: Scope) -> torch.Tensor:
    if not value.dims and not scope.catching:
        return value.data
    return make_tensor(value, Cell(value, scope), (), scope.lanes)


def read(tensor: Tensor, lanes: Lanes | None) -> Batched:
    cell = tensor._cell
    at_home = tensor._lanes is lanes
    if at_home and tensor._stamp == cell.version:
        return tensor._value
    if tensor._applications:
        on_reading_marked(tensor)
        cell, at_home = tensor._cell, tensor._lanes is lanes
    if not isinstance(cell.value, Batched):
        raise RuntimeError(
            "this tensor was made while a function was being traced and has no values; "
            "return it from that function instead of storing it"
        )
    value = _viewed(cell, tensor._views, lanes)
    if at_home and not tensor._applications:
        tensor._value, tensor._stamp = value, cell.version
    return value


def _viewed(cell: Cell, views: Sequence[View], lanes: Lanes | None) -> Batched:
    if lanes is not None and views and (early := count_before_narrowing(cell, views, lanes)):
        cell.gathered = True
        views, value = views[early:], lanes.narrow(_viewed(cell, views[:early], lanes.parent))
    else:
        value = lanes.read(cell) if lanes else cell.value
        check_in_scope(value, lanes)
    for view in views:
        value = narrowed(apply_view(view, value, lanes), lanes)
    return value


def count_before_narrowing(cell: Cell, views: Sequence[View], lanes: Lanes) -> int:
    """How many views to apply in the enclosing lanes. Narrowed first, a row would be copied whole
    for each of the lanes that one of these views tells apart, and their writes would collide."""
    count = 0
    for position, view in enumerate(views if lanes is not cell.home else (), 1):
        if is_indexed_by(view, lanes):
            break
        if tells_apart(view, lanes):
            count = position
    return count


def tells_apart(view: View, lanes: Lanes) -> bool:
    """Whether the view binds a dim that these lanes hide."""
    return view.op.write_back is None and not lanes.hidden.isdisjoint(view.adds)


def is_indexed_by(view: View, *lanes: Lanes | None) -> bool:
    """Whether the view took an argument that exists only in some of these lanes."""
    held = dims_of(arguments_in((view.args, view.kwargs)))
    return any(dim._lanes is not None and dim._lanes in lanes for dim in held)


def narrowed(value: Batched, lanes: Lanes | None) -> Batched:
    return lanes.narrow(value) if lanes else value


def check_in_scope(value: Batched, lanes: Lanes | None) -> None:
    for dim in value.dims:
        if dim._lanes not in (None, lanes) and not (lanes and lanes.within(dim._lanes)):
            regroup(dim._lanes.membership(), "a value escapes from a branch that some lanes take")
            raise RuntimeError(
                f"this tensor was made in a branch or loop step that only some lanes of "
                f"{dim._lanes.roots} entered, and is used outside it; return it from the branch, "
                "or carry it through the loop, instead of storing it in a list or an object"
            )


def bare(value: Batched) -> Batched | torch.Tensor:
    """The form in which rules take a value."""
    return value if value.dims else value.data


def run_rule(op: Op, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.rule is not None:
        result = op.rule(func, *args, **kwargs)
        if result is not NotImplemented:
            return result
    return Op.fallback(func, *args, **kwargs)


def view_arguments(view: View, base: Batched, lanes: Lanes | None) -> tuple[tuple, dict[str, Any]]:
    def fill(arg: Any) -> Any:
        if arg is BASE:
            return bare(base)
        if isinstance(arg, Batched):
            check_in_scope(arg, lanes)
            return narrowed(arg, lanes)
        return arg

    return map_arguments(fill, (view.args, view.kwargs))


def apply_view(view: View, base: Batched, lanes: Lanes | None) -> Batched:
    args, kwargs = view_arguments(view, base, lanes)
    with torch.set_grad_enabled(view.grad_enabled):
        if view.op.primitive or any(isinstance(x, Batched) for x in arguments_in((args, kwargs))):
            result = run_rule(view.op, view.func, args, kwargs)
        else:
            result = view.func(*args, **kwargs)
    return as_batched(result if view.position is None else arguments_in(result)[view.position])


def repack(tensor: torch.Tensor) -> None:
    """Lays the tensor's cell out as one lane alone would have it.

    Torch gives a result the stride order of its inputs, so a dim may end up between a lane's own
    axes. Ops whose outcome depends on strides, such as ``view``, call this first.
    """
    if not isinstance(tensor, Tensor):
        return
    cell = tensor._cell
    value = cell.value
    if cell.scope is None or not isinstance(value, Batched) or not value.dims:
        return
    with no_torch_function():
        if not value.data.is_contiguous() and not is_dense(value.shape, value.strides):
            with recording_grad():
                cell.value = value.packed()
            cell.version += 1
            cell.unpacked = cell.version, value
