"""The interpreter that records a program instead of running it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lanewise.control.structured.source import prepared
from lanewise.core.errors import Untraceable, refusals
from lanewise.core.primitives import common, require
from lanewise.core.registry import Op
from lanewise.core.seeding import follows_a_seeding
from lanewise.core.torch_private import takes_default_device
from lanewise.graph.tracing import composing, elementwise, making, moving, reducing  # noqa: F401
from lanewise.graph.tracing.branching import record_switch
from lanewise.graph.tracing.derivatives import TracedLinearization
from lanewise.graph.tracing.looping import record_loop
from lanewise.graph.tracing.opaque import record_opaque, record_write
from lanewise.graph.tracing.site import Site
from lanewise.graph.tracing.store import Store, is_traced
from lanewise.graph.tracing.values import guessed, known

# Calls, counting those of loop bodies that are traced more than once.
MAX_CALLS = 20_000


class Tracer:
    recording = True

    def __init__(self, store: Store, may_seed: bool) -> None:
        self.store, self._may_seed = store, may_seed
        self._calls = 0
        self._device = torch.get_default_device()

    def call(self, op: Op, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        store = self.store
        self._calls += 1
        if self._calls > MAX_CALLS:
            raise Untraceable(
                f"the trace has more than {MAX_CALLS:,} torch calls; keep long loops rolled, with "
                "while or for over range, and have them change only tensors and numbers"
            )
        store.mark_line()
        if func is common:
            return self._common(*args)
        if op.random and self._may_seed and follows_a_seeding(args, kwargs):
            raise Untraceable("a graph cannot seed a generator; seed it outside the function")
        if self._device.type != "cpu" and takes_default_device(func) and not kwargs.get("device"):
            kwargs = {**kwargs, "device": self._device}
        site = Site(store, op.name, func, args, kwargs)
        if not (store.began_with_grad or store.linearizations) and site.tracks_grad:
            raise Untraceable("grad is switched on inside a function that was called with it off")
        if op.writes:
            return record_write(site)
        result = site.by_rule()
        return record_opaque(site, op) if result is NotImplemented else result

    def _common(self, size: torch.Tensor) -> int:
        guess = guessed(self.store, size)
        require(size == guess, RuntimeError(f"a length that was {guess} when traced has changed"))
        return guess

    def switch(self, index: torch.Tensor, branches: Sequence[Callable[[], Any]]) -> Any:
        self.store.mark_line()
        return record_switch(self.store, index, branches)

    def while_loop(
        self, test: Callable[[list], Any], body: Callable[[list], list], state: list
    ) -> list:
        self.store.mark_line()
        return record_loop(self.store, test, body, state)

    def uniform(self, test: torch.Tensor) -> bool | None:
        node = self.store.read(test).node
        return bool(node.params["value"]) if node.op == "constant" else None

    def is_local(self, tensor: Any) -> bool:
        return is_traced(tensor) and tensor._cell.block is self.store.block

    def agreed(self, tensor: torch.Tensor) -> torch.Tensor:
        return known(self.store, tensor)

    def linearize(self, fn: Any, primals: Sequence[torch.Tensor]) -> TracedLinearization:
        self.store.mark_line()
        return TracedLinearization(self.store, fn, primals)

    def prepare(self, fn: Any) -> Any:
        return prepared(fn)

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes back all that is recorded from now on."""
        take_back, noted = self.store.checkpoint(), refusals.get()
        count = len(noted)

        def forget() -> None:
            take_back()
            del noted[count:]

        return forget
