"""Runs a function on a batch, and again on groups of its lanes wherever they part ways."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch

from lanewise.control.structured.aliases import watching
from lanewise.core.batched import inverse_of
from lanewise.core.cell import Cell
from lanewise.core.dispatch import entering
from lanewise.core.draws import Draw, refused_draw
from lanewise.core.errors import Source, Untraceable, warn_fallback
from lanewise.core.frame import QUIET_RUNS, Divergence, Frame
from lanewise.core.guesses import Guesses
from lanewise.core.primitives import bind
from lanewise.core.reading import settled, value_of
from lanewise.core.scope import current_scope
from lanewise.core.strides import is_dense, stride_order
from lanewise.core.switches import switch_back, switches
from lanewise.core.tensor import Tensor
from lanewise.core.torch_private import no_torch_function, shares_storage
from lanewise.core.trees import replacing
from lanewise.transforms.axes import Inputs
from lanewise.transforms.generators import Generators
from lanewise.transforms.second_opinion import complaint_about, is_in_doubt
from lanewise.transforms.stacking import Piece, Rows, listed_rows, piece_of

# Regrouping is quiet up to ``QUIET_RUNS`` groups that are smaller.
_SMALLEST_PAYING_GROUP = 8

_OVERLAPPING = "the function writes to a mapped input that overlaps another; clone one of them"


@dataclass(order=True, slots=True)
class _Group:
    """Ordered by first lane, so the exception that escapes is the one that the loop would raise."""

    first: int
    rows: Rows = field(compare=False)
    replay: list[torch.Tensor] = field(compare=False, default_factory=list)
    alone: bool = field(compare=False, default=False)  # one lane, to be run as plain Python


class Regrouping:
    """One call of a vmapped function."""

    def __init__(
        self, func: Any, inputs: Inputs, kwargs: dict[str, Any], out_dims: Any, randomness: str
    ) -> None:
        self._func, self._inputs, self._kwargs = func, inputs, kwargs
        self._out_dims, self._randomness = out_dims, randomness
        self._generators, self._switches = Generators(randomness), switches()
        self._pending: list[_Group] = []
        self._runs = self._abandoned = self._small_groups = 0
        self._warned = False
        self._complaint: tuple[str, Source] | None = None  # once one lane has got through
        self._seconds_batched = self._seconds_alone = 0.0
        self._lanes_alone = 0

    def run(self, chunks: Sequence[range]) -> list[Piece]:
        if not self._inputs.size:
            return [self._run_empty()]
        outer = current_scope().frames
        pieces = []
        for chunk in chunks:
            self._pending, self._abandoned = [_Group(chunk.start, chunk)], 0
            while self._pending:
                group = heapq.heappop(self._pending)
                known = [len(frame.draws) for frame in outer]
                if piece := self._run_group(group):
                    pieces.append(piece)
                for frame, count in zip(outer, known, strict=True):
                    # Fewer outer lanes might be grouped otherwise here, and draw in another order.
                    if group.rows is not chunk and len(frame.draws) > count:
                        frame.replayable = False
        return pieces

    def _run_empty(self) -> Piece:
        """No lane decides a branch, so any path that gets through will do to show the shapes."""
        guesses = Guesses()
        while True:
            frame = Frame(0, self._randomness)
            frame.guesses = guesses
            try:
                result = self._run_in(frame, self._bound(self._inputs.tensors, frame))
            except Exception as error:
                self._abandon(frame)
                guesses.backtrack(error)
            else:
                return piece_of(result, range(0), frame.dim, self._out_dims)

    def _run_group(self, group: _Group) -> Piece | None:
        if self._runs:
            self._generators.rewind()
        self._runs += 1
        start = perf_counter()
        try:
            if group.alone:
                piece = self._run_alone(group)
                if self._complaint is not None:
                    reason, source = self._complaint
                    self._warn(f"vmap runs one lane at a time: {reason}", source)
                self._lanes_alone += 1
                self._seconds_alone += perf_counter() - start
                return piece
            batched = self._run_batched(group)
            self._seconds_batched += perf_counter() - start
            return batched
        except Exception as error:
            if not isinstance(error, Warning) and not current_scope().interpreter.recording:
                error.add_note(f"Raised in lane {group.first} of a vmap over {self._inputs.size}.")
            raise

    def _run_alone(self, group: _Group) -> Piece:
        example = [tensor.select(0, group.first) for tensor in self._inputs.tensors]
        result = self._func(*self._inputs.with_mapped(example), **self._kwargs)
        if self._randomness == "error" and self._generators.torch_has_drawn():
            raise refused_draw("the function")
        return piece_of(result, group.rows, None, self._out_dims)

    def _run_batched(self, group: _Group) -> Piece | None:
        rows = group.rows
        frame = Frame(len(rows), self._randomness)
        frame.replay = group.replay[::-1]
        parts = [self._part(tensor, rows) for tensor in self._inputs.tensors]
        bound = self._bound(parts, frame)
        if not isinstance(rows, range):
            for copy, tensor in zip(bound, self._inputs.tensors, strict=True):
                _note_gaps(copy._cell, tensor)
        versions = [tensor._cell.version for tensor in bound]
        try:
            result = self._run_in(frame, bound)
            if not isinstance(rows, range):
                written = [k for k, t in enumerate(bound) if t._cell.version != versions[k]]
                self._write_back(written, parts, rows, frame)
        except (Exception, Divergence) as error:
            # Whatever a bare ``except`` made of the signal, the frame still has it.
            if frame.divergence is None:
                if not self._leaves_to_the_loop(error, group, frame):
                    raise
                return None
        if frame.divergence is None:
            return piece_of(result, rows, frame.dim, self._out_dims)
        for outer in current_scope().frames:
            if outer.divergence is not None:
                raise outer.divergence
        self._abandon(frame)
        self._split(group, frame, frame.divergence)
        return None

    def _abandon(self, frame: Frame) -> None:
        frame.undo()
        switch_back(self._switches)

    def _leaves_to_the_loop(self, error: BaseException, group: _Group, frame: Frame) -> bool:
        scope = current_scope()
        # Other draws might not raise, and so hide what the loop would show.
        is_repeatable = not (frame.draws or group.replay or scope.interpreter.recording)
        if not (is_repeatable and isinstance(error, Exception) and is_in_doubt(error)):
            return False
        if any(outer.divergence is not None for outer in scope.frames):
            return False
        self._abandon(frame)
        self._complaint = complaint_about(error)
        with no_torch_function():
            for row in _singles(listed_rows(group.rows)):
                heapq.heappush(self._pending, _Group(int(row), row, alone=True))
        return True

    def _part(self, tensor: torch.Tensor, rows: Rows) -> torch.Tensor:
        if not isinstance(rows, range):
            return _gathered(tensor, rows)
        return tensor if len(rows) == self._inputs.size else tensor[rows.start : rows.stop]

    @staticmethod
    def _bound(tensors: Sequence[torch.Tensor], frame: Frame) -> list[Any]:
        return [bind(tensor, (0,), (frame.dim,)) for tensor in tensors]

    def _run_in(self, frame: Frame, bound: list[Any]) -> Any:
        args = self._inputs.with_mapped(bound)
        frame.reached = self._func, args, self._kwargs
        try:
            with entering(frames=(*current_scope().frames, frame)), watching():
                return replacing({Tensor}, settled, self._func(*args, **self._kwargs))
        finally:
            frame.finish()

    def _write_back(
        self, written: list[int], parts: list[torch.Tensor], rows: torch.Tensor, frame: Frame
    ) -> None:
        """A group works on copies of its rows."""
        if not written:
            return
        tensors = self._inputs.tensors
        memory = [value_of(tensor).data for tensor in tensors]
        with no_torch_function():
            for k, other in itertools.product(written, range(len(memory))):
                if k != other and shares_storage(memory[k], memory[other]):
                    frame.diverge(None, _OVERLAPPING)
        for k in written:
            # A leaf that requires grad can only have been written with grad off.
            with torch.set_grad_enabled(not (memory[k].is_leaf and memory[k].requires_grad)):
                tensors[k][rows.to(tensors[k].device)] = parts[k]

    def _split(self, group: _Group, frame: Frame, divergence: Divergence) -> None:
        if current_scope().interpreter.recording:
            raise Untraceable(divergence.reason)
        if not frame.replayable:
            raise RuntimeError(
                f"at {divergence.source} {divergence.reason}, after an inner vmap has regrouped "
                "and drawn random numbers, which cannot be replayed; use @lw.structured"
            )
        # The traceback holds every value of the abandoned run.
        divergence.__traceback__ = None
        with no_torch_function():
            parts = self._parts(len(group.rows), divergence, drew=bool(frame.draws))
            rows = listed_rows(group.rows)
            for part in parts:
                replay, own = _replay(frame.draws, frame, part), rows.index_select(0, part)
                alone = len(own) == 1 and (not replay or len(rows) == 1)
                heapq.heappush(self._pending, _Group(int(own[0]), own, replay, alone))
        frame.draws.clear()

    def _parts(self, size: int, divergence: Divergence, *, drew: bool) -> list[torch.Tensor]:
        """The positions of each new group within the old."""
        if divergence.labels is None:
            if size > 1:
                self._warn(f"vmap runs one lane at a time: {divergence.reason}", divergence.source)
            return _singles(torch.arange(size, device="cpu"))
        labels, positions = divergence.labels.sort(stable=True)
        parts = positions.split(labels.unique_consecutive(return_counts=True)[1].tolist())
        self._abandoned += 1
        self._small_groups += sum(len(part) < _SMALLEST_PAYING_GROUP for part in parts)
        mostly_small = self._small_groups * _SMALLEST_PAYING_GROUP > self._inputs.size
        if self._abandoned <= QUIET_RUNS and not (self._small_groups > QUIET_RUNS and mostly_small):
            return list(parts)
        self._warn(
            f"vmap keeps running the function again for ever smaller groups, because "
            f"{divergence.reason}; decorate it with @lw.structured, so that paths rejoin, "
            "or keep the value in a tensor",
            divergence.source,
        )
        # With draws, the clock must not decide: a seed has to give the same numbers each time.
        if drew or self._loop_would_be_done():
            return _singles(positions)
        small = [part for part in parts if len(part) < _SMALLEST_PAYING_GROUP]
        large = [part for part in parts if len(part) >= _SMALLEST_PAYING_GROUP]
        # One lane of each group goes alone, to measure what the plain loop costs.
        return _singles(torch.cat([*small, *(p[:1] for p in large)])) + [p[1:] for p in large]

    def _loop_would_be_done(self) -> bool:
        if not self._lanes_alone:
            return False
        return self._seconds_batched > self._seconds_alone / self._lanes_alone * self._inputs.size

    def _warn(self, message: str, source: Source) -> None:
        if not self._warned:
            self._warned = True
            warn_fallback(message, source)


def _singles(positions: torch.Tensor) -> list[torch.Tensor]:
    return list(positions.split(1))


def _gathered(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """A copy of some rows, in each of which the strides keep their order."""
    rows = rows.to(tensor.device)
    layout = _row_major_order(tensor)
    if layout == sorted(layout):
        return tensor.index_select(0, rows)
    return tensor.permute(layout).index_select(0, rows).permute(inverse_of(layout))


def _row_major_order(tensor: torch.Tensor) -> list[int]:
    return [0, *(axis + 1 for axis in stride_order(tensor.shape[1:], tensor.stride()[1:]))]


def _note_gaps(gathered: Cell, tensor: torch.Tensor) -> None:
    strides = tensor.stride()
    if is_dense(tensor.shape[1:], strides[1:]):
        return
    if gathered.scope is None:  # a plain tensor, once it is bound
        gathered.strides = strides[1:]
    else:
        gathered.strides = tuple(strides[axis] for axis in _row_major_order(tensor))


def _replay(draws: list[Draw], frame: Frame, positions: torch.Tensor) -> list[torch.Tensor]:
    return [own for draw in draws if (own := draw.of_group(frame.dim, positions)) is not None]
