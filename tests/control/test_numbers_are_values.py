"""A Python number shares no memory with the tensor that it came from, or with one made of it."""

import enum

import numpy as np
import pytest
import torch

import lanewise as lw
from tests.modes import in_modes
from tests.oracle import assert_equals_loop


def read_by_item(x, k):
    counter = k * 1
    n = counter.item()
    counter += 5
    return x * n


def read_by_int(x, k):
    counter = k * 1
    n = int(counter)
    counter.zero_()
    return x * n


def read_by_float(x, k):
    total = x.detach().double()
    before = float(total)
    total.mul_(3)
    return x * before


def read_by_bool(x, k):
    flag = k > 1
    was, item = bool(flag), flag.item()
    flag.logical_not_()
    return x * was + item


def bound_of_a_range(x, k):
    remaining = k * 1
    for _ in range(remaining):
        remaining -= 1
        x = x * 2
    return x


def index_of_a_list(x, k):
    position = k * 1
    chosen = [x, x * 2, x * 3, x * 4][position]
    position.zero_()
    return chosen


def listed_as_an_index(x, k):
    table, n = x * torch.arange(16.0).view(4, 4), int(k)
    table[[0, n]] = table[[n, 0]]
    return table[[n]] + table[[1, n]].sum() + table[0][[n, 2]].sum()


def made_into_tensors(x, k):
    n = int(k)
    for made in (torch.as_tensor(n), torch.tensor(n), torch.tensor([n]), torch.full((), n)):
        made.add_(7)
    return x * n


@in_modes("structured", "dims", "graph", "compiled")
@pytest.mark.parametrize(
    "program",
    [
        read_by_item,
        read_by_int,
        read_by_float,
        read_by_bool,
        bound_of_a_range,
        index_of_a_list,
        made_into_tensors,
    ],
)
def test_a_number_keeps_its_value_when_a_tensor_is_written_to(mode, program):
    args = torch.randn(6, requires_grad=True), torch.tensor([0, 3, 1, 2, 3, 1])
    assert_equals_loop(mode(program), program, args)


@in_modes()
def test_a_list_of_numbers_indexes_one_axis(mode):
    args = torch.randn(6, requires_grad=True), torch.tensor([2, 3, 1, 2, 3, 1])
    assert_equals_loop(mode(listed_as_an_index), listed_as_an_index, args)


def divides_a_narrow_int(x, k):
    samples, scale = (x.detach() * 50).to(torch.int8), int(k) * 200 + 100
    return samples / scale, scale / samples, torch.div(samples, scale)


def scales_a_half(x, k):
    large, scale = (x.detach() + 1000).half(), int(k) * 40_000 + 1000
    small = large / scale
    large /= scale
    return small, large, scale * (small / 100)


def lists_a_float_beside_a_double(x, k):
    return torch.tensor([int(k) / 7, x.detach().double()])


@in_modes()
@pytest.mark.parametrize(
    "program", [divides_a_narrow_int, scales_a_half, lists_a_float_beside_a_double]
)
def test_a_number_keeps_its_digits_beside_a_tensor(mode, program):
    args = torch.randn(6), torch.tensor([0, 3, 1, 2, 3, 1])
    tolerances = {"rtol": 0, "atol": 0} if program is lists_a_float_beside_a_double else {}
    assert_equals_loop(mode(program), program, args, **tolerances)


TENTHS = np.arange(4, dtype=np.float32) / 10


class Access(enum.IntFlag):
    READ = 1


@pytest.mark.parametrize(
    "use",
    [
        lambda n: int((n / 10 >= TENTHS).sum() + (np.clip(TENTHS, 0, n / 10) == n / 10).sum()),
        lambda n: int((np.full(1, 100, np.uint8) * n)[0]),
        lambda n: 2 if ~(n > np.float64(1.5)) else 3,
        lambda n: torch.tensor(np.sqrt(2.0) if n > 1 else np.sqrt(3.0)).element_size(),
        lambda n: (n & Access.READ).value,
        lambda n: torch.ones(n, 2).sum() + torch.ones(()).new_ones(n, 3).sum(),
    ],
)
def test_a_number_is_pythons_own_to_code_that_tells_the_difference(use):
    def program(x, k):
        return x * use(int(k))

    args = torch.randn(6), torch.tensor([1, 1, 2, 2, 3, 3])
    assert_equals_loop(lw.vmap(lw.structured(program)), program, args)
