"""Lane numbers among the arguments of a torch call.

Where torch would take a tensor as well, they become one. Elsewhere the lanes must agree.
"""

from typing import Any

import torch

from lanewise.control.numbers import Number
from lanewise.core import stand_in
from lanewise.core.registry import Op
from lanewise.core.stand_in import TensorLike
from lanewise.core.trees import arguments_in, map_arguments
from lanewise.ops.promotion import is_inexact

_OPERATORS = (*stand_in.ARITHMETIC, *stand_in.BITWISE, "div")
_COMPARISONS = frozenset(f"{wrap}{n}{wrap}" for n in stand_in.COMPARISONS for wrap in ("", "__"))
_CLAMPS = frozenset({"clamp", "clip", "clamp_", "clip_"})
_DIVISIONS = ("div", "divide", "truediv", "true_divide")
_SCALINGS = frozenset({"mul", "multiply", *_DIVISIONS})
_GIVING_FLOATS = frozenset({"copysign", "xlogy", *_DIVISIONS})
_ELEMENTWISE = frozenset(
    {
        *(f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")),
        *(
            f"{name}{in_place}"
            for name in """add sub subtract rsub mul multiply div divide true_divide floor_divide
            remainder fmod pow copysign xlogy lerp clamp_min clamp_max where bitwise_and bitwise_or
            bitwise_xor bitwise_left_shift bitwise_right_shift""".split()
            for in_place in ("", "_")
        ),
        *_COMPARISONS,
        *_CLAMPS,
    }
)

# The position and keyword of the argument that may hold lane numbers as they are.
_VALUES = {
    **dict.fromkeys(("full", "full_like"), (1, "fill_value")),
    **dict.fromkeys(("masked_fill", "masked_fill_"), (2, "value")),
    "new_full": (2, "fill_value"),
    "fill_": (1, "value"),
    "narrow": (2, "start"),
    "select": (2, "index"),
}
_DATA = frozenset({"tensor", "as_tensor", "asarray", "scalar_tensor", "new_tensor"})


def _replacing(convert: Any, tree: Any) -> Any:
    return map_arguments(lambda arg: convert(arg) if isinstance(arg, Number) else arg, tree)


def _held(number: Number) -> torch.Tensor:
    return number.tensor


def _as_index(number: Number) -> Any:
    return number.tensor if number.kind is int else number.agreed()


def _index_of(index: Any) -> Any:
    """A list of numbers indexes one axis, where torch reads a list of tensors as a tuple."""
    if type(index) is list and all(isinstance(x, Number | int) for x in index):
        return torch.tensor(index)
    return _replacing(_as_index, index)


def _elementwise(op: Op, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
    def as_value(arg: Any) -> Any:
        return arg.as_tensor() if isinstance(arg, TensorLike) else arg

    args, kwargs = map_arguments(as_value, (args, kwargs))
    if isinstance(kwargs.get("alpha"), Number):
        kwargs["alpha"] = kwargs["alpha"].agreed()
    if (
        op.name in _COMPARISONS
        and torch.is_tensor(args[0])
        and torch.can_cast(args[0].dtype, torch.int64)
    ):
        args = (args[0].long(), *args[1:])  # the number may lie outside a narrow type
    operands = arguments_in((args, kwargs))
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    if op.name == "where":
        tensors = [x for x in tensors if x.dtype != torch.bool] or tensors
    if not tensors:
        return _replacing(Number.as_tensor, (args, kwargs))
    is_exact = not any(map(is_inexact, (x.dtype for x in tensors)))
    if is_exact and _bare(op) in _GIVING_FLOATS and not kwargs.get("rounding_mode"):
        # The number may lie outside a narrow type.
        return _replacing(
            lambda n: n.tensor.to(tensors[0].device, torch.get_default_dtype()), (args, kwargs)
        )
    args, kwargs = _replacing(lambda number: number.beside(*tensors), (args, kwargs))
    if op.name in _CLAMPS:  # torch takes two numbers or two tensors

        def bound(arg: Any) -> Any:
            if not isinstance(arg, int | float):
                return arg
            return tensors[0].new_full((), arg, dtype=torch.result_type(tensors[0], arg))

        return map_arguments(bound, (args, kwargs))
    return args, kwargs


def _bare(op: Op) -> str:
    """The name without the marks of an operator, or of its reflected and in-place forms."""
    name = op.name.strip("_")
    return name[1:] if op.name.startswith("__") and name[1:] in _OPERATORS else name


def _is_scaling_a_half(op: Op, args: tuple, kwargs: dict[str, Any]) -> bool:
    is_scaling = _bare(op) in _SCALINGS and len(args) == 2 and not kwargs
    return is_scaling and getattr(args[0], "dtype", None) in (torch.float16, torch.bfloat16)


def _lower(op: Op, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if _is_scaling_a_half(op, args, kwargs):  # torch does not round the number to a half first
        scaled = func(args[0].float(), args[1])
        return args[0].copy_(scaled) if op.writes else scaled.to(args[0].dtype)
    if op.name in _ELEMENTWISE:
        args, kwargs = _elementwise(op, args, kwargs)
    elif op.name in ("__getitem__", "__setitem__"):
        args = (args[0], _index_of(args[1]), *_replacing(_held, args[2:]))
    elif op.name in _DATA:
        is_typed = kwargs.get("dtype") or op.name == "new_tensor" or len(args) > 1
        dtypes = [getattr(x, "dtype", None) for x in arguments_in(args)]
        is_wide = any(str(dtype).endswith(("float64", "complex128")) for dtype in dtypes)
        args = _replacing(_held if is_typed or is_wide else Number.as_tensor, args)
        if op.name != "new_tensor":
            if op.name == "scalar_tensor" and not is_typed:
                kwargs = {**kwargs, "dtype": torch.get_default_dtype()}
            func, kwargs = (
                torch.tensor,
                dict(zip(("dtype", "device"), args[1:], strict=False), **kwargs),
            )
            args = args[:1]
    elif op.name in _VALUES:
        position, keyword = _VALUES[op.name]
        args = tuple(_replacing(_held, x) if k == position else x for k, x in enumerate(args))
        kwargs = {key: _replacing(_held, x) if key == keyword else x for key, x in kwargs.items()}
    args, kwargs = _replacing(Number.agreed, (args, kwargs))
    return func(*args, **kwargs)


stand_in.lowerings.append((Number, _lower))
