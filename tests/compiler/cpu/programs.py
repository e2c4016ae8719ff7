"""Hand-written lane programs, and a comparison of kernels with the reference evaluator."""

import pytest
import torch

from lanewise.compiler.cpu import jit
from lanewise.compiler.cpu.kernel import CpuKernel
from lanewise.compiler.lane.builder import Builder
from lanewise.compiler.lane.functions import expand
from lanewise.compiler.lane.program import Buffer, Program
from tests.compiler.reference import ReferenceKernel

X86 = "x86_64-unknown-linux-gnu"
AARCH64 = jit.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")


def target_named(name):
    """The host, or an older x86 processor that the host can stand in for."""
    host = jit.host()
    if name == "host":
        return host
    if "+avx2" not in host.features.split(","):
        pytest.skip("this processor cannot run AVX2")
    older = {"avx2": ("haswell", "+avx2"), "sse": ("nehalem", "")}
    return jit.Target(host.triple, *older[name])


def build(write, buffers, grid_rank=1, scalars=()):
    """The program that ``write(builder, *lane positions)`` gives, for buffers like these."""
    b = Builder()
    write(b, *(b.lane(axis) for axis in range(grid_rank)))
    kinds = tuple(Buffer(buffer.dtype, buffer.dim()) for buffer in buffers)
    return Program(grid_rank, kinds, tuple(scalars), b.finish())


def check(program, grid, buffers, target, scalars=(), tolerance=0):
    """Launches into the buffers, which must come out as the reference leaves them."""
    expected = [buffer.clone() for buffer in buffers]
    assert ReferenceKernel(expand(program))(grid, expected, scalars)
    assert CpuKernel(program, target)(grid, buffers, scalars)
    for number, (buffer, wanted) in enumerate(zip(buffers, expected, strict=True)):
        torch.testing.assert_close(
            buffer,
            wanted,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, number=number: f"buffer {number}: {text}",
        )


def while_loop(b, state, test, step):
    def body(*state):
        state = step(*state)
        return [test(*state), *state]

    return b.branch(test(*state), lambda: b.loop(state, body), lambda: state)


def mandelbrot(b, i):
    cx, cy = (b.load(number, torch.float32, [i]) for number in range(2))
    zero = b.const(0, torch.float32)
    *_, steps = while_loop(
        b,
        [zero, zero, b.const(0, torch.int64)],
        lambda x, y, steps: (x * x + y * y <= 4) & (steps < 256),
        lambda x, y, steps: [x * x - y * y + cx, 2 * x * y + cy, steps + 1],
    )
    b.store(2, [i], steps)


def kepler(b, i):
    mean, e = (b.load(number, torch.float32, [i]) for number in range(2))

    def body(x, turn):
        error = x - e * b.apply("sin", x) - mean
        done = abs(error) <= 1e-5
        (x,) = b.branch(done, lambda: [x], lambda: [x - error / (1 - e * b.apply("cos", x))])
        return [~done & (turn + 1 < 50), x, turn + 1]

    x, _ = b.loop([b.const(torch.pi, torch.float32), b.const(0, torch.int64)], body)
    b.store(2, [i], x)


def nearest(b, i):
    axes = [b.const(k, torch.int64) for k in range(3)]
    point = [b.load(0, torch.float32, [i, k]) for k in axes]

    def body(j, best, where):
        dx, dy, dz = (
            p - b.load(1, torch.float32, [j, k]) for p, k in zip(point, axes, strict=True)
        )
        distance = dx * dx + dy * dy + dz * dz
        return [b.select(distance < best, distance, best), b.select(distance < best, j, where)]

    start = [b.const(torch.inf, torch.float32), b.const(0, torch.int64)]
    b.store(2, [i], b.repeat(b.scalar(0, torch.int64), start, body)[1])
