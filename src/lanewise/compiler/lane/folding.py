"""Identities on one pure op. Each keeps every value, every NaN and every gradient."""

import math
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from lanewise.compiler.lane.builder import Constant, as_held
from lanewise.compiler.lane.program import COMPARISONS, Statement, Value

COMMUTATIVE = frozenset({"add", "mul", "eq", "ne", "and", "or", "xor", "mul_high"})

_PACKING = {torch.int32: "i", torch.int64: "q", torch.float32: "f", torch.float64: "d"}

# Python's floats have over twice the digits of float32, so rounding these twice does no harm.
_EVALUATORS: dict[str, Callable[..., Constant]] = {
    **{
        op: getattr(operator, op) for op in [*COMPARISONS, "add", "sub", "mul", "neg", "abs", "xor"]
    },
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda a: not a if isinstance(a, bool) else ~a,
    "div": operator.truediv,
    "sqrt": math.sqrt,
    "detach": lambda a: a,
}

# Casts that lose nothing, so that a cast of their result may as well be a cast of their operand.
_WIDENINGS = {
    (torch.int32, torch.int64),
    (torch.int32, torch.float64),
    (torch.float32, torch.float64),
    *((torch.bool, dtype) for dtype in _PACKING),
}


class Writer(Protocol):
    """Where the rules look operands up, and write what they make."""

    @property
    def constants(self) -> Mapping[Value, Constant]: ...

    @property
    def defined_by(self) -> Mapping[Value, Statement]: ...

    def const(self, number: Constant, dtype: torch.dtype) -> Value: ...

    def apply(self, op: str, dtype: torch.dtype, *args: Value) -> Value: ...


def fold(writer: Writer, op: str, args: Sequence[Value], dtype: torch.dtype) -> Value | None:
    """A simpler value equal to the op's result, if any. Constants come last if they can."""
    constants = writer.constants
    if args and args[0] in constants and args[-1] in constants and len(args) < 3:
        number = _evaluate(op, [constants[arg] for arg in args], args[0].dtype, dtype)
        if number is not None:
            return writer.const(number, dtype)
    rule = _RULES.get(op)
    return rule(writer, op, dtype, *args) if rule else None


def _evaluate(
    op: str, numbers: list[Any], source: torch.dtype, dtype: torch.dtype
) -> Constant | None:
    first, width = numbers[0], 8 * source.itemsize
    if op in _EVALUATORS:
        undefined = (op == "div" and numbers[1] == 0) or (op == "sqrt" and first < 0)
        return None if undefined else _EVALUATORS[op](*numbers)
    if op == "cast":
        changes_kind = source.is_floating_point != dtype.is_floating_point
        return None if changes_kind and not abs(first) < 2**31 else first
    if op == "bitcast" and not math.isnan(first):
        (number,) = struct.unpack(_PACKING[dtype], struct.pack(_PACKING[source], first))
        return None if math.isnan(number) else number
    if op in ("shift_left", "shift_right") and numbers[1] in range(width):
        return first << numbers[1] if op == "shift_left" else first >> numbers[1]
    return None


def _operand_of(writer: Writer, value: Value, op: str) -> Value | None:
    statement = writer.defined_by.get(value)
    return statement.args[0] if statement and statement.op == op else None


def _before_widening(writer: Writer, value: Value) -> Value | None:
    source = _operand_of(writer, value, "cast")
    return source if source and (source.dtype, value.dtype) in _WIDENINGS else None


def _sum(writer: Writer, op: str, dtype: torch.dtype, a: Value, b: Value) -> Value | None:
    number = writer.constants.get(b)
    # -0 + 0 is 0, so only one of the two zeros leaves every float as it is.
    if number == 0 and (isinstance(number, int) or (math.copysign(1, number) < 0) == (op == "add")):
        return a
    if negated := _operand_of(writer, b, "neg"):
        return writer.apply("sub" if op == "add" else "add", dtype, a, negated)
    if op == "add" and (negated := _operand_of(writer, a, "neg")):
        return writer.apply("sub", dtype, b, negated)
    return None


def _product(writer: Writer, op: str, dtype: torch.dtype, a: Value, b: Value) -> Value | None:
    number = writer.constants.get(b)
    if number is None:
        return None
    if number == 1:
        return a
    if number == -1:
        return writer.apply("neg", dtype, a)
    if number == 0 and not dtype.is_floating_point:
        return b
    fraction, exponent = math.frexp(number)
    if op == "div" and abs(fraction) == 0.5 and abs(exponent) < 120:
        return writer.apply("mul", dtype, a, writer.const(1 / number, dtype))
    return None


def _power(writer: Writer, op: str, dtype: torch.dtype, a: Value, b: Value) -> Value | None:
    """The exponents for which torch, too, calls another function."""
    exponent = writer.constants.get(b)
    if exponent == 0:
        return writer.const(1, dtype)
    if exponent == 1:
        return a
    if exponent == 2:
        return writer.apply("mul", dtype, a, a)
    names: dict[Constant | None, str] = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
    if dtype.is_floating_point and exponent in names:
        return writer.apply(names[exponent], dtype, a)
    return None


def _involution(writer: Writer, op: str, dtype: torch.dtype, a: Value) -> Value | None:
    return _operand_of(writer, a, op)


def _abs(writer: Writer, op: str, dtype: torch.dtype, a: Value) -> Value | None:
    inner = _operand_of(writer, a, "abs") or _operand_of(writer, a, "neg")
    return inner and writer.apply("abs", dtype, inner)


def _logic(writer: Writer, op: str, dtype: torch.dtype, a: Value, b: Value) -> Value | None:
    number = writer.constants.get(b)
    ones = True if dtype == torch.bool else -1
    if a is b:
        return writer.const(0, dtype) if op == "xor" else a
    if number == 0:
        return b if op == "and" else a
    if number == ones:
        return writer.apply("not", dtype, a) if op == "xor" else a if op == "and" else b
    if _operand_of(writer, a, "not") is b or _operand_of(writer, b, "not") is a:
        return writer.const(0 if op == "and" else ones, dtype)
    return None


def _shift(writer: Writer, op: str, dtype: torch.dtype, a: Value, b: Value) -> Value | None:
    return a if writer.constants.get(b) == 0 else None


def _comparison(writer: Writer, op: str, dtype: torch.dtype, a: Value, b: Value) -> Value | None:
    if a is b and not a.dtype.is_floating_point:
        return writer.const(op in ("eq", "le"), dtype)
    if a.dtype == torch.bool and b in writer.constants and op in ("eq", "ne"):
        return a if writer.constants[b] == (op == "eq") else writer.apply("not", dtype, a)
    sources = _before_widening(writer, a), _before_widening(writer, b)
    narrow = sources[0] or sources[1]
    if narrow is None or (narrow.dtype == torch.bool and op in ("lt", "le")):
        return None
    operands = []
    for wide, source in zip((a, b), sources, strict=True):
        number = writer.constants.get(wide, math.nan)
        if source and source.dtype == narrow.dtype:
            operands.append(source)
        elif math.isfinite(number) and as_held(number, narrow.dtype) == number:
            operands.append(writer.const(number, narrow.dtype))
        else:
            return None
    return writer.apply(op, dtype, *operands)


def _cast(writer: Writer, op: str, dtype: torch.dtype, a: Value) -> Value | None:
    if a.dtype == dtype:
        return a
    source = _before_widening(writer, a) if op == "cast" else _operand_of(writer, a, op)
    return source and writer.apply(op, dtype, source)


def _select(
    writer: Writer, op: str, dtype: torch.dtype, test: Value, a: Value, b: Value
) -> Value | None:
    constants = writer.constants
    if test in constants or a is b:
        return a if constants.get(test) else b
    if opposite := _operand_of(writer, test, "not"):
        return writer.apply(op, dtype, opposite, b, a)
    for side, option in enumerate((a, b), 1):
        inner = writer.defined_by.get(option)
        if inner and inner.op == op and inner.args[0] is test:
            options = (inner.args[1], b) if side == 1 else (a, inner.args[2])
            return writer.apply(op, dtype, test, *options)
    if dtype == torch.bool and (a in constants or b in constants):
        fixed, other = (a, b) if a in constants else (b, a)
        gate = test if constants[fixed] == (fixed is a) else writer.apply("not", dtype, test)
        return writer.apply("or" if constants[fixed] else "and", dtype, gate, other)
    return None


_RULES: dict[str, Any] = {
    op: rule
    for ops, rule in [
        ("add sub", _sum),
        ("mul div", _product),
        ("pow", _power),
        ("neg not", _involution),
        ("abs", _abs),
        ("and or xor", _logic),
        ("shift_left shift_right shift_right_unsigned", _shift),
        ("eq ne lt le", _comparison),
        ("cast bitcast", _cast),
        ("select", _select),
    ]
    for op in ops.split()
}
