"""Nested operators in structured code, which may overwrite their own temporary results."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import lanewise as lw
from tests.oracle import assert_equals_loop

# Enough elements for a temporary to be overwritten.
LANES, WIDTH = 8, 4096


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, s, n, w: torch.tanh(s * (x + 1) + x) - x,
        lambda x, s, n, w: (x - x.sin()).abs().max() + (2 * x).sum() / 3 - (1 + x).min(),
        lambda x, s, n, w: 1 - x / (x * x + 1),
        lambda x, s, n, w: (n + 1) / 2 + (n * 2).sin(),
        lambda x, s, n, w: (x + 1) * s.double() + (x * 2) * n,
        lambda x, s, n, w: (x * 2) + torch.stack([x, -x]),
        lambda x, s, n, w: (x + 1) + (x + 2 < s),
        lambda x, s, n, w: (w @ (x + 1)).relu() @ w / 64,
        lambda x, s, n, w: (x.view(64, 64).T + x.view(64, 64) * 2).T.view(-1),
        lambda x, s, n, w: (x * 1j + 1).abs() + x,
    ],
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_equals_the_loop(fn, requires_grad):
    x, s = torch.randn(LANES, WIDTH, requires_grad=requires_grad), torch.randn(LANES)
    args = x, s, torch.randint(9, (LANES, WIDTH)), torch.randn(3, WIDTH) / 64
    before, in_dims = x.detach().clone(), (0, 0, 0, None)
    assert_equals_loop(lw.vmap(lw.structured(fn), in_dims), fn, args, in_dims, atol=1e-3, rtol=1e-3)
    assert torch.equal(x, before)


def test_other_objects_get_real_tensors_in_pythons_order():
    seen = []

    class Scale:
        def __rmul__(self, other):
            seen.append(isinstance(other, torch.Tensor))
            return other

        def abs(self, other):
            return other * self

    def grown(x):
        return x.add_(1)

    def fn(x):
        x, scale = x.clone(), Scale()
        return (x + 1) * scale + scale.abs(x * 2) + (x * grown(x) - x)

    assert_equals_loop(lw.vmap(lw.structured(fn)), fn, (torch.randn(5),))
    assert seen and all(seen)


def test_a_torch_function_mode_sees_each_call():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return result * 2 if func is torch.tanh else result

    def fn(x):
        with Doubling():
            return torch.tanh(x + 1) + x

    assert_equals_loop(lw.vmap(lw.structured(fn)), fn, (torch.randn(5),))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize("bound", [0.1, -0.0, 1e-50, 1e300, 16777217.0, float("nan")])
def test_a_bound_is_rounded_as_torch_rounds_it(bound, dtype):
    def fn(x):
        return x * 1 < bound, x * 1 <= bound, x * 1 > bound, x * 1 >= bound

    x = torch.tensor([0.1, 0.0, 1e-45, 3e38, 16777216, torch.inf, -1], dtype=torch.float64)
    x = x.to(dtype) if dtype.is_floating_point else torch.tensor([0, 16777216, 16777217])
    assert_equals_loop(lw.vmap(lw.structured(fn)), fn, (x,))
