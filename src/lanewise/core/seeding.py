"""Notices a function that seeds a generator, so that in the loop all lanes draw the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lanewise.core.agreement import go_lane_by_lane
from lanewise.core.frame import Frame
from lanewise.core.reach import Snapshot
from lanewise.core.torch_private import is_just_seeded, no_torch_function

# Torch tells nobody of a seeding, and one just before a call leaves the same state as one in it.
_SEEDERS = frozenset({"manual_seed", "set_seed", "seed_everything"})
_SEEDS = (
    "the function seeds a generator, which a batch would do once for all lanes; seed it outside, "
    "and pass randomness='same' if lanes are to draw the same numbers"
)


def may_seed(code: Snapshot) -> bool:
    return not _SEEDERS.isdisjoint(code.names)


def follows_a_seeding(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a draw with these arguments is the first since its generator was seeded.
    ``torch.manual_seed`` seeds all devices, so the CPU's generator stands for the default ones."""
    given = (arg for arg in (*args, *kwargs.values()) if type(arg) is torch.Generator)
    with no_torch_function():
        return is_just_seeded(next(given, torch.default_generator))


def leave_seeding_to_the_loop(frames: tuple[Frame, ...]) -> None:
    for frame in frames:
        if frame.randomness == "different" and may_seed(Snapshot(frame.reached)):
            go_lane_by_lane([frame.dim], _SEEDS)
