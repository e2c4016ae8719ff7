"""The tensor that user code holds: it looks like one lane and stands for all."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from lanewise.core.agreement import refuse_batching
from lanewise.core.batched import Batched
from lanewise.core.cell import Cell, View
from lanewise.core.lanes import Lanes, roots_of
from lanewise.core.scope import current_scope
from lanewise.core.torch_private import (
    forward_grad_enabled,
    make_wrapper,
    no_torch_function,
    requiring_grad,
    running_checkpoint,
)

if TYPE_CHECKING:
    from lanewise.core.dim import Dim

_NO_AXES = torch.Size()
on_made_in_forward: Any = None  # set by custom_functions


class Tensor(torch.Tensor):
    """A tensor with first-class dims. Its shape counts positional axes only."""

    __slots__ = ("_applications", "_cell", "_form", "_lanes", "_stamp", "_value", "_views")

    # A cell and a chain of views say what the tensor is. _value caches the outcome: it holds while
    # _lanes are the live lanes and _stamp is the cell's version.
    _cell: Cell
    _views: tuple[View, ...]
    _value: Any
    _lanes: Lanes | None
    _stamp: int
    _form: tuple[torch.Size, torch.dtype, torch.device]  # asking the data would call our mode
    _applications: tuple  # the autograd.Functions whose output this may be

    _dispatch: ClassVar[Callable[[Any, tuple, dict[str, Any]], Any]]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return cls._dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        from lanewise.core.aten_door import dispatch_aten

        return dispatch_aten(func, args, kwargs or {})

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The dims that this tensor varies along. Those of a vmap are not listed."""
        known = (*self._value.dims, *(() if self._views else self._cell.value.dims))
        return tuple(dim for dim in roots_of(known) if dim._frame is None)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._form[0]

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._form[0])

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._form[1]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._form[2]

    def dim(self) -> int:
        return len(self._form[0])

    def numel(self) -> int:
        return self._form[0].numel()

    def _become(self, other: Tensor) -> None:
        """Takes on the other's identity, for ops such as ``squeeze_`` that change no element."""
        if not current_scope().interpreter.is_local(self):
            refuse_batching(
                "a branch or loop changes in place the shape or the history of a tensor from "
                "outside it; use the op's out-of-place form, such as x = x.detach()"
            )
        self._cell, self._views, self._value = other._cell, other._views, other._value
        self._lanes, self._stamp, self._form = other._lanes, other._stamp, other._form
        with no_torch_function():
            self.data = other  # torch's own code reads the wrapper's shape
        self._show_requires_grad()

    def _show_requires_grad(self) -> None:
        """After a write. ``Function.apply`` asks the wrapper, without telling us."""
        with no_torch_function():
            if self._cell.value.requires_grad and not self._views and self.is_leaf:
                requiring_grad(self)


def make_tensor(value: Any, cell: Cell, views: tuple[View, ...], lanes: Lanes | None) -> Tensor:
    """Call with torch functions disabled. ``value`` is what the views give in ``lanes``."""
    strides: tuple[int, ...]
    if type(value) is Batched:
        data, count = value.data, len(value.dims)
        if data.ndim == count:
            shape, strides = _NO_AXES, ()
        else:
            shape, strides = data.shape[count:], data.stride()[count:]
    else:
        data, shape, strides = value, value.shape, value.strides
    dtype, device, requires_grad = data.dtype, data.device, data.requires_grad
    if requires_grad and lanes is not None and not lanes.are_under(running_checkpoint()):
        refuse_batching(
            "a checkpoint in a branch or loop would be computed again without its lanes; put it "
            "around the whole branch or loop"
        )
    # By position, which is quicker. The others are the offset, memory format and pinning.
    tensor = make_wrapper(
        Tensor, shape, strides, None, None, dtype, torch.strided, device, False, requires_grad
    )
    tensor._form, tensor._applications = (shape, dtype, device), ()
    tensor._cell, tensor._views, tensor._value = cell, views, value
    tensor._lanes, tensor._stamp = lanes, cell.version
    if not forward_grad_enabled() and not torch.is_inference_mode_enabled():
        on_made_in_forward(tensor)
    return tensor
