"""Write PyTorch code for one example; batch it, differentiate it and compile it."""

from lanewise.core.errors import FallbackWarning

__all__ = ["FallbackWarning"]
