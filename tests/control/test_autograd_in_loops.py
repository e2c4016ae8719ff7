"""Custom Functions and checkpoints in loops that lanes leave at different steps."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lanewise as lw
from tests.modes import in_modes
from tests.oracle import assert_equals_loop


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_new):
        return x + 1 if is_new else x

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


def carried(x, k, is_new):
    for _ in range(k):
        x = Doubling.apply(x, is_new)
    return x


def carried_past_an_exit(x, k, is_new):
    for turn in range(9):
        x = Doubling.apply(x, is_new)
        if turn >= k:
            break
    return x


def made_from_an_outer_tensor(x, k, is_new):
    for turn in range(9):
        y = Doubling.apply(x, is_new)
        if turn >= k:
            return y
    return x


def in_a_while_loop(x, k, is_new):
    return lw.while_loop(
        lambda x, k: k > 0, lambda x, k: (Doubling.apply(x, is_new), k - 1), (x, k)
    )[0]


def arguments():
    return torch.randn(12, 2, requires_grad=True), torch.arange(12) % 6


@in_modes("structured", "dims")
@pytest.mark.parametrize("is_new", [True, False])
@pytest.mark.parametrize(
    "program", [carried, carried_past_an_exit, made_from_an_outer_tensor, in_a_while_loop]
)
def test_a_function_keeps_its_backward(program, is_new, mode):
    rewritten = lw.structured(program)
    batched = mode(lambda x, k: rewritten(x, k, is_new))
    assert_equals_loop(batched, lambda x, k: program(x, k, is_new), arguments())


def checkpoint_in_a_loop(x, k):
    outer = x * 2
    for _ in range(k):
        x = checkpoint(lambda y: (y * outer).sin(), x, use_reentrant=False)
    return x


def checkpoint_in_a_branch(x, k):
    return checkpoint(torch.sin, x, use_reentrant=False) if k > 1 else x


@pytest.mark.parametrize("fn", [checkpoint_in_a_loop, checkpoint_in_a_branch])
def test_a_checkpoint_of_some_lanes_runs_lane_by_lane(fn):
    with pytest.warns(lw.FallbackWarning, match="checkpoint"):
        assert_equals_loop(lw.vmap(lw.structured(fn)), fn, arguments())


@pytest.mark.filterwarnings("error::lanewise.FallbackWarning")
def test_a_checkpoint_around_a_vmap_stays_batched():
    def fn(x, k):
        for _ in range(k):
            x = x.sin()
        return x

    def batched(x, k):
        return checkpoint(lw.vmap(lw.structured(fn)), x, k, use_reentrant=False)

    assert_equals_loop(batched, fn, arguments())
