"""One run of a vmapped function, and the signal that asks for it to be run again in groups."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

import torch

from lanewise.core.dim import Dim
from lanewise.core.errors import Signal, Source, user_line

if TYPE_CHECKING:
    from lanewise.core.draws import Draw
    from lanewise.core.guesses import Guesses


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
        self.running = True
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
