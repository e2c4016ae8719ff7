"""The ambient state: who interprets calls, which lanes are live and which vmaps are running."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch

from lanewise.core.torch_private import without_function_modes

if TYPE_CHECKING:
    from lanewise.core.dim import Dim
    from lanewise.core.frame import Frame
    from lanewise.core.lanes import Lanes
    from lanewise.core.registry import Op


class Interpreter(Protocol):
    """Runs a program or records it. Lower layers reach higher ones through this alone."""

    recording: bool

    def call(self, op: Op, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """One torch call or primitive, already lowered: no stand-in is among its arguments."""

    def switch(self, index: torch.Tensor, branches: Sequence[Callable[[], Any]]) -> Any:
        """In each lane, the tree that ``branches[index]`` returns. The index is 0-d and in range:
        int64, or bool with false first."""

    def while_loop(
        self, test: Callable[[list], Any], body: Callable[[list], list], state: list
    ) -> list:
        """In each lane, ``while test(state): state = body(state)``. The test gives a Python bool
        or a 0-d bool tensor. The list is taken over, so that old values can die."""

    def uniform(self, test: torch.Tensor) -> bool | None:
        """The value of a 0-d bool tensor, if all live lanes are known to have the same."""

    def is_local(self, tensor: Any) -> bool:
        """Whether no lanes but the live ones can hold this Tensor."""

    def agreed(self, tensor: torch.Tensor) -> torch.Tensor:
        """The plain value that the tensor has in all live lanes; regroups them until it has one."""

    def linearize(self, fn: Any, primals: Sequence[torch.Tensor]) -> Any:
        """What stands in for ``transforms.Linearization``, or None if torch's autograd will do."""

    def prepare(self, fn: Any) -> Any:
        """The form in which to run a function of the user's."""


@dataclass(slots=True, eq=False)
class Scope:
    """Changed only by entering a copy."""

    interpreter: Interpreter
    lanes: Lanes | None = None
    frames: tuple[Frame, ...] = ()
    catching: bool = False  # calls on plain tensors are seen too, and their results are Tensors
    functorch_level: int = 0
    mapped: frozenset[Dim] = frozenset()  # those that a structured function's arguments came with

    def changed(self, **changes: Any) -> Scope:
        """``dataclasses.replace``, in a fifth of the time."""
        scope = Scope(
            self.interpreter,
            self.lanes,
            self.frames,
            self.catching,
            self.functorch_level,
            self.mapped,
        )
        for name, value in changes.items():
            setattr(scope, name, value)
        return scope

    def repeats_along(self, dim: Dim) -> bool:
        """Whether each lane of a dim of the user's has its own copy of what is made here."""
        return dim in self.mapped or (self.lanes is not None and dim in self.lanes.hidden)

    def visible(self, dims: Sequence[Dim]) -> tuple[Dim, ...]:
        """The dims that a value varying along ``dims`` has here."""
        lanes = self.lanes
        if lanes is None:
            return tuple(dims)
        return tuple(dict.fromkeys(lanes.dim if dim in lanes.hidden else dim for dim in dims))

    def lane_dims(self) -> tuple[Dim, ...]:
        """The dims along which the running code is repeated, whatever its arguments."""
        narrowed = () if self.lanes is None else self.lanes.roots
        return self.visible([*(frame.dim for frame in self.frames), *narrowed])


# The eager interpreter lives in a higher layer, which puts it here when it is imported.
ROOT = Scope(None)  # type: ignore[arg-type]

ambient: ContextVar[Scope] = ContextVar("lanewise scope", default=ROOT)
current_scope = ambient.get


@contextmanager
def outside_any_scope() -> Iterator[None]:
    """Runs torch calls as they are: at once, on all lanes, and with no default device."""
    token = ambient.set(ROOT)
    try:
        with without_function_modes():
            yield
    finally:
        ambient.reset(token)
