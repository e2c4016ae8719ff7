"""Runs one lowered call eagerly: unwrap, apply the rule, and wrap results as values or views."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from lanewise.core.agreement import go_lane_by_lane, refuse_batching
from lanewise.core.batched import Batched, as_batched, dims_of, same_dims
from lanewise.core.cell import BASE, Cell, View
from lanewise.core.draws import check_repeatable, dims_drawn_along, remembered
from lanewise.core.failures import separate_failing_lanes
from lanewise.core.lanes import Lanes
from lanewise.core.reading import bare, narrowed, own, read, run_rule
from lanewise.core.registry import Op
from lanewise.core.scope import Scope, current_scope
from lanewise.core.seeding import follows_a_seeding, leave_seeding_to_the_loop
from lanewise.core.tensor import Tensor, make_tensor
from lanewise.core.torch_private import (
    ends_a_recomputation,
    in_custom_forward,
    no_torch_function,
    shares_storage,
)
from lanewise.core.trees import arguments_in, map_arguments
from lanewise.core.writing import write

_CONTAINERS = (tuple, list, slice)
on_written_in_forward: Any = None  # set by custom_functions


class _Operands:
    """Replaces Tensors by their values, and remembers which tensor gave which."""

    __slots__ = ("batched", "lanes", "pairs", "wrapped")

    def __init__(self, lanes: Lanes | None) -> None:
        self.lanes = lanes
        self.pairs: list[tuple[torch.Tensor, Batched | torch.Tensor]] = []
        self.batched = self.wrapped = False

    def unwrap(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            value = read(arg, self.lanes)
            self.wrapped = True
            if value.dims:
                self.batched = True
                self.pairs.append((arg, value))
                return value
            self.pairs.append((arg, value.data))
            return value.data
        if isinstance(arg, torch.Tensor):
            self.pairs.append((arg, arg))
        elif isinstance(arg, _CONTAINERS):
            return arg if type(arg) is torch.Size else map_arguments(self.unwrap, arg)
        return arg


def call(op: Op, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    scope = current_scope()
    with no_torch_function():
        if op.writes:
            return _call_writing(op, func, args, kwargs, scope)
        operands = _Operands(scope.lanes)
        values = [operands.unwrap(arg) for arg in args]
        options = {key: operands.unwrap(arg) for key, arg in kwargs.items()} if kwargs else kwargs
        if op.random:
            dims = dims_drawn_along(
                scope, "dropout or a draw in place" if op.primitive else op.name
            )
            check_repeatable(scope, dims, [value for _, value in operands.pairs])
            if scope.frames and follows_a_seeding(args, kwargs):
                leave_seeding_to_the_loop(scope.frames)
            drawn = _run(op, func, [dims, *values], options, scope)
            result = (
                map_arguments(partial(remembered, scope=scope), drawn) if scope.frames else drawn
            )
        elif operands.batched or op.primitive:
            result = _run(op, func, values, options, scope)
        elif operands.wrapped:
            result = func(*values, **options)
        else:
            result = NotImplemented
        if op.fresh and isinstance(result, Batched):
            return own(result, scope)
    if result is NotImplemented:
        # Only our mode brings such a call. The modes below it, such as a default device, apply.
        result = func(*args, **kwargs)
    with no_torch_function():
        return _Results(op, func, values, options, operands, scope).wrap(result)


def _run(op: Op, func: Any, args: Any, kwargs: dict[str, Any], scope: Scope) -> Any:
    try:
        return run_rule(op, func, args, kwargs)
    except Exception as error:
        if scope.catching and not ends_a_recomputation(error):
            separate_failing_lanes(error, partial(run_rule, op, func), args, kwargs)
        raise


class _Results:
    """Wraps what a call returned, as a view of an operand wherever it shares that one's memory."""

    __slots__ = ("args", "func", "kwargs", "op", "operands", "scope")

    def __init__(
        self, op: Op, func: Any, args: list, kwargs: dict, operands: _Operands, scope: Scope
    ) -> None:
        self.op, self.func, self.args, self.kwargs = op, func, args, kwargs
        self.operands, self.scope = operands, scope

    def wrap(self, result: Any) -> Any:
        if isinstance(result, Batched | torch.Tensor):
            return self._wrap_one(result, None)
        if not isinstance(result, tuple | list):
            return result
        positions = iter(range(len(arguments_in(result))))
        return map_arguments(lambda item: self._wrap_one(item, next(positions)), result)

    def _wrap_one(self, result: Any, position: int | None) -> Any:
        if not isinstance(result, Batched | torch.Tensor) or isinstance(result, Tensor):
            return result
        value = as_batched(result)
        if not value.dims and value.data.layout is not torch.strided:
            return value.data
        if self.op.write_back is not None:
            return self._view(value, *self.operands.pairs[0], position)
        if not self.op.fresh:
            for tensor, operand in self.operands.pairs:
                source = operand.data if isinstance(operand, Batched) else operand
                if source.layout is torch.strided and shares_storage(value.data, source):
                    return self._view(value, tensor, operand, position)
        return own(narrowed(value, self.scope.lanes), self.scope)

    def _view(
        self, value: Batched, tensor: torch.Tensor, operand: Any, position: int | None
    ) -> Any:
        base, scope = as_batched(operand), self.scope
        if value.data is base.data and same_dims(value.dims, base.dims):
            return tensor
        if isinstance(tensor, Tensor):
            if not value.dims and not scope.catching:
                return value.data
            cell, views = tensor._cell, tensor._views
        elif self.op.write_back is not None or any(dim._lanes for dim in value.dims):
            cell, views = Cell(base, None), ()
        elif value.dims or (scope.catching and in_custom_forward()):
            # An autograd.Function that returns its input makes a view of it, which must be seen.
            return make_tensor(value, Cell(value, None), (), None)
        else:
            return value.data
        args, kwargs = map_arguments(
            lambda arg: BASE if arg is operand else arg, (tuple(self.args), self.kwargs)
        )
        before = set(base.dims)
        adds = tuple(dim for dim in value.dims if dim not in before)
        view = View(self.op, self.func, args, kwargs, position, torch.is_grad_enabled(), adds)
        return make_tensor(narrowed(value, scope.lanes), cell, (*views, view), scope.lanes)


def _call_writing(op: Op, func: Any, args: tuple, kwargs: dict[str, Any], scope: Scope) -> Any:
    if not args:  # torch.nn.init passes everything by keyword
        first, *rest = kwargs
        args, kwargs = (kwargs[first],), {key: kwargs[key] for key in rest}
    target, others = args[0], (args[1:], kwargs)
    if not isinstance(target, torch.Tensor):
        refuse_batching(f"{op.name} writes to several tensors at once; write to each by itself")
    operands = _Operands(scope.lanes)
    varying = dims_of(arguments_in(map_arguments(operands.unwrap, others)))
    outcome = None

    def change(value: Batched) -> None:
        nonlocal outcome
        # Read again: widening may have moved an operand that is a view of the target.
        values, options = map_arguments(_Operands(scope.lanes).unwrap, others)
        try:
            if value.dims or op.primitive:
                outcome = run_rule(op, func, (bare(value), *values), options)
            else:
                outcome = func(value.data, *values, **options)
        except Exception as error:
            if value.dims and not isinstance(error, Warning):
                go_lane_by_lane(value.dims, f"{op.name} raises in at least one lane ({error})")
            raise

    if isinstance(target, Tensor):
        if in_custom_forward():
            on_written_in_forward()
        if target._applications:
            read(target, scope.lanes)
        cell, views = target._cell, target._views
    else:
        cell, views = Cell(Batched(target, ()), None), ()
    write(cell, views, varying, scope, change)
    if isinstance(target, Tensor):
        target._show_requires_grad()
    return None if outcome is None else target
