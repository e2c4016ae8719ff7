"""One run of a vmapped function, and the signal that asks for it to be run again in groups."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from lanewise.core.dim import Dim
from lanewise.core.errors import Signal, Source, user_line
from lanewise.core.torch_private import no_torch_function

if TYPE_CHECKING:
    from lanewise.core.draws import Draw
    from lanewise.core.guesses import Guesses

# Regrouping is quiet up to this many abandoned runs.
QUIET_RUNS = 32


class Divergence(Signal):
    """The lanes of ``frame`` cannot go on together. Those with equal ``labels`` can; with no
    labels, each goes alone, for the reason given."""

    def __init__(self, frame: Frame, labels: torch.Tensor | None, reason: str) -> None:
        super().__init__(reason)
        self.frame = frame
        self.labels = labels
        self.reason = reason
        self.source: Source = user_line()


class Frame:
    def __init__(self, size: int, randomness: str) -> None:
        self.dim = Dim("vmap", size)
        self.dim._frame = self
        self.randomness = randomness
        self.reached: Sequence[Any] = ()  # the function and its arguments, while it runs
        self.running = True
        self.is_revived = False  # for a custom backward, which can be run again as the function was
        self._rows: torch.Tensor | None = None  # those that it is revived for, if not all
        # Kept apart from the exception, which a bare ``except`` may swallow.
        self.divergence: Divergence | None = None
        # How to undo the first write to each thing that is older than this run.
        self.journal: dict[int, Callable[[], None]] = {}
        # The draws of this run, and those of an earlier one that are still to come, last first.
        self.draws: list[Draw] = []
        self.replay: list[torch.Tensor] = []
        self.replayable = True
        self.guesses: Guesses | None = None  # if there are no lanes

    def diverge(self, labels: torch.Tensor | None, reason: str) -> NoReturn:
        if self.divergence is None:
            self.divergence = Divergence(self, labels, reason)
        raise self.divergence

    def undo(self) -> None:
        with no_torch_function():
            for undo in reversed(self.journal.values()):
                undo()
        self.journal.clear()

    def revive(self, rows: torch.Tensor | None) -> None:
        self.running = self.is_revived = True
        self.divergence, self.journal, self._rows = None, {}, rows

    def is_split_by(self, labels: torch.Tensor) -> bool:
        own = labels if self._rows is None else labels[self._rows]
        return not bool((own == own[:1]).all())

    def finish(self) -> None:
        if self.is_revived:
            self.divergence, self.journal, self._rows = None, {}, None
        self.running = self.is_revived = False
        self.reached = ()
