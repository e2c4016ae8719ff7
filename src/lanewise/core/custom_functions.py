"""Gives a custom ``autograd.Function`` its gradients.

``Function.apply`` bypasses ``__torch_function__``. Its forward runs on our Tensors, but its node
lands on their wrappers, which autograd never visits. So a Tensor that is made during a forward is
marked, and when it is next read, a Function of ours ties its data to that of the inputs.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary, ref

import torch

from lanewise.core import reading, tensor
from lanewise.core.agreement import go_lane_by_lane
from lanewise.core.batched import Batched, dims_of
from lanewise.core.cell import Cell
from lanewise.core.dispatch import entering
from lanewise.core.errors import Untraceable
from lanewise.core.reading import tensor_of, value_of
from lanewise.core.scope import ambient, current_scope
from lanewise.core.tensor import Tensor
from lanewise.core.torch_private import enabling_forward_grad, no_torch_function

_APPLY = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]

# By the id of the tuple of arguments, which each application keeps alive.
_applications: WeakValueDictionary[int, _Application] = WeakValueDictionary()


class _Anchor(torch.autograd.Function):
    """Holds on to a tensor's place in the graph, which a later write to it would move."""

    generate_vmap_rule = True

    @staticmethod
    def forward(data: torch.Tensor) -> torch.Tensor:
        return data.new_zeros(()).expand(data.shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


class _Application:
    """One call of ``function.apply(*args)``."""

    def __init__(self, function: type, args: tuple) -> None:
        self.function, self.args, self.scope = function, args, current_scope()
        self.made: list[ref[Tensor]] = []
        self.anchors: dict[int, Batched] = {}
        tensors = {k: arg for k, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
        if self.scope.interpreter.recording:
            if any(getattr(arg, "_value", arg).requires_grad for arg in tensors.values()):
                raise Untraceable(f"a graph cannot hold the backward of {function.__name__}")
            return
        values = {k: value_of(arg) for k, arg in tensors.items()}
        self.dims = tuple(dict.fromkeys((*self.scope.lane_dims(), *dims_of(values.values()))))
        if function.__module__ == "torch.utils.checkpoint":
            reason = "a reentrant checkpoint calls backward() itself; pass use_reentrant=False"
            go_lane_by_lane(self.dims, reason)
            raise RuntimeError(reason)
        for k, value in values.items():
            if value.requires_grad and not tensors[k].requires_grad:
                reason = f"{function.__name__} got a tensor written to through a view; clone it"
                go_lane_by_lane(self.dims, reason)
                raise RuntimeError(reason)
            if value.requires_grad:
                with torch.enable_grad():
                    self.anchors[k] = Batched(_Anchor.apply(value.data), value.dims)

    def tie(self, node: Any) -> None:
        alive = (made() for made in self.made)
        outputs = [x for x in alive if x is not None and x.grad_fn is node]
        for output in outputs:
            output._applications = ()
        values = [reading.read(x, self.scope.lanes).leading(self.dims) for x in outputs]
        anchors = [anchor.data for anchor in self.anchors.values()]
        call = _Backward(node, self, [x.output_nr for x in outputs], [x.dims for x in values])
        with torch.enable_grad(), enabling_forward_grad(True):
            tied = _Bridge.apply(call, [x.data for x in values], *anchors)
        for output, value, data in zip(outputs, values, tied, strict=True):
            _replace(output, Batched(data, value.dims), self.scope)


def _replace(output: Tensor, value: Batched, scope: Any) -> None:
    output._cell, output._views, output._value = Cell(value, scope), (), value
    output._lanes, output._stamp, output._applications = scope.lanes, 0, ()


class _Backward:
    """Runs the user's backward on all lanes."""

    def __init__(self, node: Any, call: _Application, positions: list[int], dims: list) -> None:
        self.node, self.positions, self.output_dims = node, positions, dims
        self.scope, self.dims = call.scope, call.dims
        self.input_dims = {k: anchor.dims for k, anchor in call.anchors.items()}

    def __call__(self, outputs: tuple, cotangents: tuple) -> list[torch.Tensor | None]:
        token = ambient.set(replace(self.scope, functorch_level=sys.maxsize))
        saved = zip(self.positions, outputs, self.output_dims, strict=True)
        self.node.lanewise_outputs = {k: Batched(data, dims) for k, data, dims in saved}
        try:
            with entering():
                given = [
                    torch.zeros(form.shape, dtype=form.dtype, device=form.device)
                    for form in self.node._input_metadata
                ]
                for k, data, dims in zip(self.positions, cotangents, self.output_dims, strict=True):
                    given[k] = tensor_of(Batched(data, dims))
                grads = self.node.apply(*given)
                grads = grads if isinstance(grads, tuple) else (grads,)
                return [self._summed(grads[k], dims) for k, dims in self.input_dims.items()]
        finally:
            del self.node.lanewise_outputs
            ambient.reset(token)

    def _summed(self, grad: torch.Tensor | None, dims: tuple) -> torch.Tensor | None:
        """An input that lanes share gets the sum of their gradients."""
        if grad is None:
            return None
        value = value_of(grad)
        others = [dim for dim in dict.fromkeys((*self.dims, *value.dims)) if dim not in set(dims)]
        with no_torch_function():
            data = value.expanded((*others, *dims))
            return data.sum(list(range(len(others)))) if others else data


class _Bridge(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(call: _Backward, results: list[torch.Tensor], *anchors: torch.Tensor) -> tuple:
        return tuple(result.detach().clone() for result in results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        # Only if the user's function saves an output, since it can then no longer be written to.
        ctx.call = inputs[0]
        if any(x.grad_fn is ctx.call.node for x in ctx.call.node.saved_tensors if x is not None):
            ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor) -> tuple:
        return None, None, *ctx.call(ctx.saved_tensors or cotangents, cotangents)


def _mark(made: Tensor) -> None:
    """Called on each Tensor that is made while forward-mode gradients are off."""
    found, frame = [], sys._getframe(1)
    while frame is not None:
        if frame.f_code is _APPLY:
            function, args = frame.f_locals["cls"], frame.f_locals["args"]
            if function.__module__ == __name__:
                return
            call = _applications.get(id(args))
            if call is None:
                call = _applications[id(args)] = _Application(function, args)
            call.made.append(ref(made))
            found.append(call)
        frame = frame.f_back  # type: ignore[assignment]
    if found:
        made._applications, made._stamp = tuple(reversed(found)), -1


def _settle(marked: Tensor) -> None:
    """Called when a marked Tensor is read."""
    node = marked.grad_fn
    if outputs := getattr(node, "lanewise_outputs", None):
        if marked.output_nr in outputs:
            _replace(marked, outputs[marked.output_nr], current_scope())
        return
    for call in marked._applications:
        if call is not None and getattr(node, "_forward_cls", None) is call.function:
            call.tie(node)
            return


tensor.on_made_in_forward = _mark
reading.on_reading_marked = _settle
