"""A vmap inside one of torch's own transforms, whose wrappers hide its tensors' memory."""

import pytest
import torch

import lanewise as lw
from tests.modes import in_modes
from tests.oracle import assert_same, loop

pytestmark = pytest.mark.filterwarnings("ignore::lanewise.FallbackWarning")


def writes_in_a_loop(x, k):
    total = x * 1
    for _ in range(k):
        total += x
    return total


def fills_a_buffer(x, k):
    buffer = x.new_zeros(3)
    buffer[1:] = x
    return buffer


def writes_through_a_view(x, k):
    whole = x * 1
    part = whole[1:]
    if k > 1:
        part += x[0]
    return whole + part


def writes_through_a_detached_alias(x, k):
    y = x * 1
    alias = y.detach()
    if k > 1:
        y = y + 1
        alias = y.detach()
    alias *= 2
    return y


def takes_a_gradient_itself(x, k):
    weight = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    return torch.func.grad(lambda y: (y @ weight).sin().sum())(x)


def takes_a_tangent_itself(x, k):
    return torch.func.jvp(torch.sin, (x,), (torch.ones(2),))[1]


TRANSFORMS = {
    "grad": lambda fn: torch.func.grad_and_value(lambda x: fn(x).square().sum()),
    "jvp": lambda fn: lambda x: torch.func.jvp(fn, (x,), (x.cos(),)),
    "vmap": lambda fn: lambda x: torch.vmap(fn)(torch.stack([x, -x])),
}


@in_modes("vmap", "structured")
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize(
    "fn",
    [
        writes_in_a_loop,
        fills_a_buffer,
        writes_through_a_view,
        writes_through_a_detached_alias,
        takes_a_gradient_itself,
        takes_a_tangent_itself,
    ],
)
def test_equals_the_loop(fn, name, mode):
    x, k = torch.randn(8, 2), torch.arange(8) % 4
    got, want = (TRANSFORMS[name](lambda x, f=f: f(x, k))(x) for f in (mode(fn), loop(fn)))
    assert_same(got, want, rtol=1e-4, atol=1e-4)


def test_bare_dims_between_two_transforms_are_refused():
    def outer(x):
        i = lw.dims(1)
        return torch.func.grad(torch.sin)(x[i]).order(i).sum()

    with pytest.raises(RuntimeError, match=r"between two torch\.func transforms"):
        torch.func.grad(outer)(torch.ones(2))
