"""Lanes that leave a loop in the middle of a turn, and what the others go on with."""

import pytest
import torch

import lanewise as lw
from tests.modes import in_modes
from tests.oracle import assert_equals_loop


def fresh_tensor_is_written_later(x, k):
    total, turns = torch.zeros(()), 0
    while turns < k:
        if turns == 1:
            total = torch.zeros(())
        total += 1
        turns += 1
    return total + x


def fresh_tensor_is_written_after_the_exit(x, k):
    turns = 0
    while True:
        total = torch.ones(2)
        if turns >= k:
            return total
        total += 1
        turns += 1


def object_outlives_the_exit(x, k):
    for turn in range(9):
        normal = torch.distributions.Normal(x, 2.0, validate_args=False)
        if turn >= k:
            break
        x = normal.log_prob(x * 2) + normal.mean
    return x


def list_is_changed_after_the_exit(x, k):
    while True:
        pair = [x, x * 2]
        if k == 0:
            break
        pair[0] = pair[0] + 1
        x, k = pair[0] * pair[1], k - 1
    return pair[0] + pair[1]


def view_is_made_before_the_exit(x, k):
    while True:
        base = torch.stack([x, x * 2, x * 3])
        tail, picked = base[1:], base[k % 3]
        if k == 0:
            return base
        tail += picked.clone()
        x, k = base.sum() / 7, k - 1


def two_exits_and_else(x, k):
    for turn in range(3):
        y = x * 1.5
        if y > 1:
            break
        z = y - 0.2
        if turn < k:
            x = z + 0.5
        else:
            return z
    else:
        y = -x
    return y * 2


def exit_reads_what_only_some_have_set(x, k):
    while True:
        if k <= 1:
            found = x * 3
        if k <= 1:
            return found
        x, k = x.sin(), k - 1


def inner_loop_leaves_both(x, k):
    for outer in range(3):
        for inner in range(3):
            x = x * 0.9 + 0.1
            if inner > k:
                break
            if x * outer > 1:
                return x
    return -x


@in_modes("structured", "dims", "compiled")
@pytest.mark.parametrize(
    "fn",
    [
        fresh_tensor_is_written_later,
        object_outlives_the_exit,
        list_is_changed_after_the_exit,
        two_exits_and_else,
        exit_reads_what_only_some_have_set,
        inner_loop_leaves_both,
    ],
)
def test_equals_the_loop(fn, mode):
    assert_equals_loop(mode(fn), fn, (torch.randn(24, requires_grad=True), torch.arange(24) % 5))


@in_modes("structured", "dims")
@pytest.mark.parametrize(
    "fn", [fresh_tensor_is_written_after_the_exit, view_is_made_before_the_exit]
)
def test_a_write_after_the_exit_spares_the_lanes_that_left(fn, mode):
    assert_equals_loop(mode(fn), fn, (torch.randn(24), torch.arange(24) % 5))


def test_only_the_lanes_that_leave_meet_an_unbound_name():
    def fn(k):
        try:
            while k < 3:
                if k == 0:
                    return missing
                k = k + 1
        except NameError:
            return k - 10
        return k

    assert lw.vmap(lw.structured(fn))(torch.arange(4)).tolist() == [-10, 3, 3, 3]


@in_modes("vmap", "structured")
def test_wide_results_return_to_their_lanes(mode):
    def fn(x, k):
        while k > 0:
            x, k = x * 2, k - 1
        return x

    assert_equals_loop(mode(fn), fn, (torch.randn(9, 1 << 14), torch.arange(9) % 3))


def waits_for_two_tests(x):
    while True:
        x = x.sin()
        if x > 0 and x < 0.5:
            return torch.stack([x, x])


def waits_for_a_nested_exit(x):
    while True:
        is_positive = 1 if x > 0 else 0
        is_large = 1 if x > 0.5 else 0
        if is_positive > is_large:
            if x < 0.4:
                break
        x = x.sin()
    return torch.stack([x, x])


@in_modes("vmap", "structured", "compiled")
@pytest.mark.parametrize("fn", [waits_for_two_tests, waits_for_a_nested_exit])
def test_an_endless_loop_ends_without_lanes(fn, mode):
    assert mode(fn)(torch.empty(0)).shape == (0, 2)


@pytest.mark.parametrize("fn", [waits_for_two_tests, waits_for_a_nested_exit])
def test_an_endless_loop_ends_on_an_empty_dim(fn):
    i = lw.dims(1)
    assert lw.structured(fn)(torch.empty(0)[i]).order(i).shape == (0, 2)
