"""Torch functions that are written in Python as other torch calls, and so need no rule.

Each starts by handing itself over to ``__torch_function__``. A copy whose test for that says no
runs the body instead; torch's own function is left as it is.
"""

from functools import cache
from types import FunctionType
from typing import Any

_TESTS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")

# The other methods reach for storage, hooks or Python values.
_METHODS = frozenset(
    """__rsub__ __rdiv__ __rmod__ __rpow__ __floordiv__ __rfloordiv__ __rlshift__ __rrshift__
    __rmatmul__ __reversed__ __contains__ pow pow_ norm split unique
    unique_consecutive stft istft""".split()
)


def _never(*_: Any) -> bool:
    return False


@cache
def opened(func: FunctionType) -> FunctionType | None:
    """The function as one that runs its body on any tensor; None if it is not a composite."""
    module = func.__globals__.get("__name__")
    is_composite = module in ("torch.nn.functional", "torch.functional") or (
        module == "torch._tensor" and func.__name__ in _METHODS
    )
    if not is_composite or set(_TESTS).isdisjoint(func.__code__.co_names):
        return None
    names = {**func.__globals__, **dict.fromkeys(_TESTS, _never)}
    body = FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body
