"""Builds and runs small lane programs for the tests of the passes."""

import torch

from lanewise.compiler.lane.builder import Builder
from lanewise.compiler.lane.program import Buffer, Program
from lanewise.compiler.lane.reverse import differentiate
from lanewise.compiler.lane.simplify import simplify
from lanewise.compiler.lane.verify import verify
from tests.compiler.reference import ReferenceKernel


def pointwise(function, *dtypes):
    """Loads an element of each input and stores what the function makes of them."""
    b = Builder()
    index = [b.lane(0)]
    results = function(b, *(b.load(k, dtype, index) for k, dtype in enumerate(dtypes)))
    results = results if isinstance(results, list | tuple) else [results]
    for k, result in enumerate(results, len(dtypes)):
        b.store(k, index, result)
    buffers = [Buffer(dtype, 1) for dtype in (*dtypes, *(result.dtype for result in results))]
    return Program(1, tuple(buffers), (), b.finish())


def run(program, *inputs):
    """The outputs of a pointwise program."""
    verify(program)
    count = len(inputs[0])
    outputs = [torch.zeros(count, dtype=buffer.dtype) for buffer in program.buffers[len(inputs) :]]
    assert ReferenceKernel(program)([count], [*inputs, *outputs])
    return outputs


def gradients(program, grid, buffers, wanted, seeded, scalars=(), kernel=ReferenceKernel):
    """``buffers`` hold the cotangents in the places of the seeded outputs."""
    backward = differentiate(simplify(program), wanted, seeded)
    verify(backward)
    backward = simplify(backward)
    verify(backward)
    found = [
        torch.zeros_like(buffers[number], dtype=buffer.dtype)
        for number, buffer in zip(wanted, backward.buffers[len(buffers) :], strict=True)
    ]
    assert kernel(backward)(grid, [*buffers, *found], scalars)
    return found


def ops(program):
    return [statement.op for statement in program.body.walk()]


def assert_identical(actual, expected):
    """Equal, with NaN in the same places and zeros of the same sign."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if actual.is_floating_point():
        assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())
