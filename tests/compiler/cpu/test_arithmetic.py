"""Every pure op and conversion equals the reference, as vectors and as scalars."""

import math

import pytest
import torch

from lanewise.compiler.lane.program import LOADED_AS, VALUE_TYPES
from tests.compiler.cpu.programs import build, check, target_named

ANY = ["eq", "ne", "lt", "le", "minimum", "maximum"]
NUMERIC = [*ANY, "add", "sub", "mul", "neg", "abs"]
BITWISE = ["and", "or", "xor", "not"]
FLOAT = [*NUMERIC, "div", "fma", "sqrt", "floor", "ceil", "trunc", "round"]
INTEGER = [*NUMERIC, *BITWISE, "mul_high", "quotient", "remainder"]
SHIFTS = ["shift_left", "shift_right", "shift_right_unsigned"]
UNARY = {"neg", "abs", "not", "sqrt", "floor", "ceil", "trunc", "round"}


@pytest.fixture(params=["host", "avx2", "sse"])
def target(request):
    return target_named(request.param)


def awkward(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        numbers = [0, 1, -1, 0.5, 2.5, -3.5, 1e-40, 1 + 2**-8, 1 + 3 * 2**-8, 7e4, 3e38]
        return torch.tensor([*numbers, math.inf, -math.inf, math.nan]).to(dtype)
    limits = torch.iinfo(dtype)
    return torch.tensor([0, 1, -1, 2, -7, 300, 70000, limits.min, limits.max]).to(dtype)


def check_both_ways(compute, operands, results, target):
    """A ``for`` over the elements makes every value uniform."""
    count = len(operands[0])
    buffers = [*operands, *(torch.zeros(2, count, dtype=dtype) for dtype in results)]

    def write(b, i):
        def one(row, index):
            loaded = [b.load(n, operand.dtype, [index]) for n, operand in enumerate(operands)]
            for number, value in enumerate(compute(b, *loaded), len(operands)):
                b.store(number, [b.const(row, torch.int64), index], value)
            return []

        one(0, i)
        b.branch(
            i.eq(0), lambda: b.repeat(b.const(count, torch.int64), [], lambda j: one(1, j)), list
        )

    check(build(write, buffers), [count], buffers, target)


@pytest.mark.parametrize("dtype", VALUE_TYPES, ids=str)
def test_operations(dtype, target):
    integer = dtype in (torch.int32, torch.int64)
    ops = FLOAT if dtype.is_floating_point else INTEGER + SHIFTS if integer else ANY + BITWISE

    def compute(b, x, y):
        for op in ops:
            if op in SHIFTS:
                yield b.apply(op, x, y & (8 * dtype.itemsize - 1))
            elif op in ("quotient", "remainder"):
                yield b.select(y.eq(0), 0, b.apply(op, x, y))
            else:
                yield b.apply(op, *[x, y, x][: 1 if op in UNARY else 3 if op == "fma" else 2])
        yield b.select(x < y, x, y)
        yield b.apply("minimum", x, 1)

    results = [torch.bool if op in ANY[:4] else dtype for op in ops] + [dtype] * 2
    operands = torch.cartesian_prod(awkward(dtype), awkward(dtype)).T.contiguous()
    check_both_ways(compute, list(operands), results, target)


@pytest.mark.parametrize("source", VALUE_TYPES, ids=str)
def test_casts(source, target):
    def compute(b, x):
        for dtype in VALUE_TYPES:
            overflows = source.is_floating_point and dtype in (torch.int32, torch.int64)
            yield (b.select(abs(x) < 1e9, x, 0) if overflows else x).cast(dtype)

    check_both_ways(compute, [awkward(source)], VALUE_TYPES, target)


@pytest.mark.parametrize("dtype", [t for t in LOADED_AS if t not in VALUE_TYPES], ids=str)
@pytest.mark.parametrize("target", ["host", "avx2"], indirect=True)
def test_narrow_types(dtype, target):
    wide = awkward(LOADED_AS[dtype])

    def compute(b, x, stored):
        return [x, *b.emit("narrow", [x], [x.dtype], dtype), stored]

    check_both_ways(compute, [wide, wide.to(dtype)], [dtype, wide.dtype, wide.dtype], target)


def test_scalars_keep_their_precision(target):
    scalars = [True, -(2**31), 2**62 + 1, 0.1, 0.1]
    buffers = [torch.zeros((), dtype=dtype) for dtype in VALUE_TYPES]

    def write(b):
        for number, dtype in enumerate(VALUE_TYPES):
            b.store(number, [], b.scalar(number, dtype))

    check(build(write, buffers, 0, VALUE_TYPES), [], buffers, target, scalars)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("target", ["host", "avx2"], indirect=True)
def test_rare_paths_of_functions(dtype, target):
    x = torch.linspace(-9, 9, 200, dtype=dtype)
    x[[3, 70, 71, 199]] = torch.tensor([1e30, -1e12, 1e-42, math.inf], dtype=dtype)

    def compute(b, x):
        return [b.apply("sin", x), b.apply("cos", x * 3), b.apply("log", x)]

    check_both_ways(compute, [x], [dtype] * 3, target)
