"""Write PyTorch code for one example; batch it, differentiate it and compile it."""

import lanewise.control.eager
import lanewise.core.primitives
import lanewise.ops  # noqa: F401 (these register the interpreter and the rules)
from lanewise.control.functional import cond, scan, switch, while_loop
from lanewise.core.dim import Dim, dims
from lanewise.core.errors import DimensionBindError, DimensionMismatchError, FallbackWarning
from lanewise.core.tensor import Tensor
from lanewise.transforms.vmap import vmap

__all__ = [
    "Dim",
    "DimensionBindError",
    "DimensionMismatchError",
    "FallbackWarning",
    "Tensor",
    "cond",
    "dims",
    "scan",
    "switch",
    "vmap",
    "while_loop",
]
