"""Tells whether the Python state that a trace read still gives the same graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch

from lanewise.compiler.keys import form_of
from lanewise.core.dim import Dim
from lanewise.core.reach import Snapshot


class Guard:
    """Captured tensors are inputs, so one may be replaced by another of its form."""

    def __init__(
        self, snapshot: Snapshot, captured: Sequence[torch.Tensor], lanes: tuple[Dim, ...]
    ) -> None:
        self._snapshot, self._captured = snapshot, list(captured)
        # Python may have looked at the shape of a tensor that the graph does not use.
        reached = {id(x): x for x in snapshot.seen.values() if isinstance(x, torch.Tensor)}
        reached.update((id(x), x) for x in captured)
        self._forms = [(x, form_of(x, lanes)) for x in reached.values()]
        # A trace that changed what it read stands for that one call.
        self.is_reusable = snapshot.is_unchanged() and not snapshot.misses_a_module()

    def captured_now(self, lanes: tuple[Dim, ...]) -> list[torch.Tensor] | None:
        """The tensors that the function would capture now; None if it must be traced again."""
        if self._snapshot.is_unchanged():
            for tensor, form in self._forms:
                if form_of(tensor, lanes) != form:
                    return None
            return self._captured
        heirs = self._heirs()
        if not heirs or any(form_of(heirs.get(id(x), x), lanes) != f for x, f in self._forms):
            return None
        return [heirs.get(id(tensor), tensor) for tensor in self._captured]

    def _heirs(self) -> dict[int, torch.Tensor] | None:
        """By id, what has taken each place of a tensor, if nothing else has changed."""
        snapshot = self._snapshot
        if not self.is_reusable or snapshot.reshaped() is not None:
            return None
        heirs: dict[int, torch.Tensor] = {}
        places: Counter[int] = Counter()
        for slot in snapshot.changed_slots():
            old, new = slot.saved, slot.get()
            if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
                return None
            if heirs.setdefault(id(old), new) is not new or id(new) in snapshot.seen:
                return None
            places[id(old)] += 1
        are_distinct = len(set(map(id, heirs.values()))) == len(heirs)
        is_whole = all(snapshot.places[key] == count for key, count in places.items())
        return heirs if are_distinct and is_whole else None
