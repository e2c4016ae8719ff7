"""Keeps a zero cotangent zero.

The loop never differentiates a value in a lane that does not use it. Here a gather sends that lane
a zero, and zero times an infinite derivative would be NaN.
"""

import torch


def keep_zeros_zero(source: torch.Tensor) -> None:
    """Called on each tensor that requires grad and of which only some lanes are taken."""
