"""The C expression for each pure statement."""

import math
import struct
from collections.abc import Sequence

import torch

from lanewise.compiler.cuda.arguments import C_TYPES
from lanewise.compiler.lane.program import Statement

# The functions that torch's own CUDA kernels take from libdevice, under their C names.
LIBDEVICE = frozenset(
    {
        *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
        *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
        *("erf", "erfc", "lgamma", "hypot", "fmod", "copysign"),
    }
)
_CALLS = {
    **{name: name for name in (*LIBDEVICE, "fma", "sqrt", "floor", "ceil", "trunc")},
    "round": "rint",
    "abs": "fabs",
}

# In these, T is the type of the first operand and U its unsigned twin.
_OF_ANY_TYPE = {
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "!{0}",
    "minimum": "minimum({0}, {1})",
    "maximum": "maximum({0}, {1})",
    "select": "{0} ? {1} : {2}",
    "detach": "{0}",
}
# Signed overflow is undefined in C, and so is a division by zero.
_OF_INTEGERS = {
    "add": "({U}){0} + ({U}){1}",
    "sub": "({U}){0} - ({U}){1}",
    "mul": "({U}){0} * ({U}){1}",
    "neg": "-({U}){0}",
    "abs": "{0} < 0 ? -({U}){0} : ({U}){0}",
    "not": "~{0}",
    "quotient": "{1} == 0 || {1} == -1 ? ({T})-({U}){0} : {0} / {1}",
    "remainder": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}",
    "shift_left": "({U}){0} << {1}",
    "shift_right": "{0} >> {1}",
    "shift_right_unsigned": "({U}){0} >> {1}",
}
_UNSIGNED = {torch.int32: "u32", torch.int64: "u64"}

# By op, operand type and result type. C's own cast is undefined for a float that is out of range.
_INTRINSICS = {
    ("mul_high", torch.int32, torch.int32): "__umulhi",
    ("mul_high", torch.int64, torch.int64): "__umul64hi",
    ("bitcast", torch.float32, torch.int32): "__float_as_int",
    ("bitcast", torch.int32, torch.float32): "__int_as_float",
    ("bitcast", torch.float64, torch.int64): "__double_as_longlong",
    ("bitcast", torch.int64, torch.float64): "__longlong_as_double",
    ("cast", torch.float32, torch.int32): "__float2int_rz",
    ("cast", torch.float32, torch.int64): "__float2ll_rz",
    ("cast", torch.float64, torch.int32): "__double2int_rz",
    ("cast", torch.float64, torch.int64): "__double2ll_rz",
}


def expression(statement: Statement, args: Sequence[str]) -> str:
    op, dtype, result = statement.op, statement.args[0].dtype, statement.results[0].dtype
    if intrinsic := _INTRINSICS.get((op, dtype, result)):
        return f"{intrinsic}({', '.join(args)})"
    if op in ("cast", "bitcast"):
        return f"({C_TYPES[result]}){args[0]}"
    if op == "narrow":
        return f"({C_TYPES[statement.attribute]}){args[0]}"
    if dtype in _UNSIGNED and op in _OF_INTEGERS:
        return _OF_INTEGERS[op].format(*args, T=C_TYPES[dtype], U=_UNSIGNED[dtype])
    if op in _CALLS:
        return f"{_CALLS[op]}{'f' * (dtype == torch.float32)}({', '.join(args)})"
    return _OF_ANY_TYPE[op].format(*args)


def literal(number: float, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return str(number).lower()
    if not dtype.is_floating_point:
        # C reads the most negative integer as the negation of one that is too large.
        return f"{number + 1}LL - 1" if number == -(1 << 63) else str(number)
    if math.isfinite(number):
        return repr(number) + "f" * (dtype == torch.float32)
    if dtype == torch.float32:
        return f"__int_as_float(0x{struct.pack('>f', number).hex()})"
    return f"__longlong_as_double(0x{struct.pack('>d', number).hex()})"
