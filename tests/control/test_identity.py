"""``is`` and ``match`` on values that differ by lane."""

import pytest
import torch

import lanewise as lw
from tests.oracle import assert_equals_loop

pytestmark = pytest.mark.filterwarnings("ignore::lanewise.FallbackWarning")
SHARED = torch.ones(())


def after_a_branch(x, k):
    best = x
    if k > 1:
        best = x + 1
    return x * 2 if best is x else x


def after_a_loop(x, k):
    best = x
    for _ in range(k):
        best = best + 1
    return x * 2 if x is not best else x


def with_a_shared_tensor(x, k):
    found = SHARED if k > 1 else x + 1
    return x * 2 if found is SHARED else x


def of_lists(x, k):
    one, other = [x], [x + 1]
    picked = one if k > 1 else other
    return picked[0] * (2 if picked is one else 3)


def in_a_pattern(x, k):
    is_large, is_odd = (True if test else False for test in (k > 1, k % 2 == 1))  # noqa: SIM210
    count = 1 if k > 0 else 2
    match is_large, (is_odd, count):
        case True, (True, _):
            x = x * 2
        case False, (_, int(1)):
            x = x * 3
    match {"flag": is_odd}:
        case {"flag": True}:
            return x + 1
    return x


def of_a_flag(x, k):
    done = False
    if k > 1:
        done = True
    return x * (done is True) + 2 * (done is not False) + 4 * (False is done is not True)


def of_a_chosen_function(x, k):
    act = [torch.sin, torch.relu, torch.cos, torch.relu][k]
    return act(x) if act is torch.relu else -x


def of_a_chosen_tensor(x, k):
    picked = [x, SHARED, x + 1, x][k]
    return x * 2 if picked is x else x


def of_unrelated_tensors(x, k):
    y = x + 1 if k > 1 else x - 1
    return x * 2 if y is x or y is None else y


BATCHED = [of_a_flag, of_a_chosen_function, of_a_chosen_tensor, of_unrelated_tensors]


@pytest.mark.parametrize("prepare", [lambda fn: fn, lw.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "fn", [after_a_branch, after_a_loop, with_a_shared_tensor, of_lists, in_a_pattern, *BATCHED]
)
def test_equals_the_loop(fn, prepare):
    args = torch.randn(8, requires_grad=True), torch.arange(8) % 4
    assert_equals_loop(prepare(lw.vmap(lw.structured(fn))), fn, args)


@pytest.mark.parametrize("fn", BATCHED)
@pytest.mark.filterwarnings("error::lanewise.FallbackWarning")
def test_stays_batched(fn):
    assert_equals_loop(lw.vmap(lw.structured(fn)), fn, (torch.randn(8), torch.arange(8) % 4))


def test_on_bare_dims_it_is_refused():
    i = lw.dims(1)
    with pytest.raises(RuntimeError, match="'is' compares objects"):
        lw.structured(after_a_branch)(torch.randn(4)[i], torch.arange(4)[i])
