"""Lanes that leave a loop in turn after turn, with values that are alike or only look so."""

import pytest
import torch

import lanewise as lw
from tests.modes import in_modes
from tests.oracle import assert_equals_loop, loop


def always_alike(x, k):
    z, count = x, int(k)
    while count > 0:
        z, count = z.sin() + x, count - 1
    return z, z.sum() * count


def a_python_number_changes_at_times(x, k):
    z, turn = x, 0
    while True:
        z, third = z.cos(), turn // 3
        if turn >= k:
            break
        turn += 1
    return z * third, z


def two_tensors_change_places(x, k):
    for turn in range(20):
        one, other = x + turn, x * turn
        pair = (one, other, one) if turn % 6 < 3 else (one, other, other)
        if turn >= k:
            break
    return pair[0] - pair[1], pair[2]


def an_outer_tensor_is_given_at_times(x, k):
    doubled = x * 2
    for turn in range(20):
        found = {"own": x + turn, "other": (x, doubled, x - turn)[turn // 4]}
        if turn >= k:
            return found["own"], found["other"]
        found = None
    return x, x


def the_keys_change_their_order(x, k):
    for turn in range(20):
        a, b = x + turn, x * turn
        found = {"a": a, "b": b} if turn % 6 < 3 else {"b": a, "a": b}
        if turn >= k:
            break
    return tuple(found.values())


def views_and_other_layouts(x, k):
    for turn in range(20):
        square = x[:, None] * (x + turn)
        kept = (square, square.T, square.T + 1)[turn // 4]
        if turn >= k:
            break
    return kept, square


def one_tensor_with_two_names_is_written_afterwards(x, k):
    for turn in range(20):
        first = second = x + turn
        if turn >= k:
            break
    first += 1
    return second, first


def an_entry_changes_at_times(x, k):
    box = [x]
    for turn in range(20):
        z = x * turn
        if turn in (4, 8):
            box[0] = z + 1
        if turn >= k:
            break
    return box[0], z


def an_inner_loop(x, k):
    z, outer = x, k * 1
    while outer > 0:
        inner = (k + outer) % 5
        while inner > 0:
            z, inner = z.sin() + 1, inner - 1
        outer = outer - 2
    return z, x


PROGRAMS = [
    always_alike,
    a_python_number_changes_at_times,
    two_tensors_change_places,
    an_outer_tensor_is_given_at_times,
    views_and_other_layouts,
    one_tensor_with_two_names_is_written_afterwards,
    an_entry_changes_at_times,
    an_inner_loop,
]


def arguments(requires_grad):
    return torch.randn(36, 3, requires_grad=requires_grad), torch.randperm(36) % 12


@in_modes("structured", "dims")
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("fn", PROGRAMS)
def test_equals_the_loop(fn, requires_grad, mode):
    assert_equals_loop(mode(fn), fn, arguments(requires_grad))


@pytest.mark.parametrize("fn", [*PROGRAMS, the_keys_change_their_order])
def test_on_a_grid(fn):
    x, k = arguments(True)
    batched = lw.vmap(lw.vmap(lw.structured(fn)))
    assert_equals_loop(batched, loop(fn), (x.view(4, 9, 3), k.view(4, 9)))


def test_a_later_change_of_shape_is_refused():
    def fn(x, k):
        for turn in range(20):
            z = (x + turn)[: 3 if turn < 8 else 2].clone()
            if turn >= k:
                return z

    with pytest.raises(RuntimeError, match=r"\(3,\).*\(2,\)|\(2,\).*\(3,\)"):
        lw.vmap(lw.structured(fn))(*arguments(False))
