"""Python numbers that have come to differ between lanes."""

import torch

from lanewise.core.stand_in import StandIn

DTYPE_OF = {bool: torch.bool, int: torch.int64, float: torch.float64}


class Number(StandIn):
    """An immutable bool, int or float in each lane, held as a 0-d bool, int64 or float64 tensor."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    def as_tensor(self) -> torch.Tensor:
        return self.tensor
