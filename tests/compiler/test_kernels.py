"""Programs that must fuse whole, on both back ends, with their gradients."""

import math

import pytest
import torch
import torch.nn.functional as F

import lanewise as lw
from benchmarks import workloads
from tests.oracle import assert_equals_loop, assert_same, gradients, loop

pytestmark = pytest.mark.usefixtures("back_end")


def fused(fn, in_dims=0):
    return lw.compile(fn if in_dims is None else lw.vmap(fn, in_dims), fullgraph=True)


def summary(fn, *args):
    return str(lw.explain(fn)(*args)).partition("\n")[0]


@pytest.mark.parametrize(
    ("name", "size"),
    [("mandelbrot", 9), ("kepler", 70), ("van_der_pol", 5), ("experts", 20), ("equilibrium", 9)],
)
def test_workloads(name, size, device):
    with torch.device("cpu"):
        fn, args, in_dims = getattr(workloads, name)(size)
    if name == "experts" and device.type != "cpu":
        pytest.skip("its closure is on the CPU")
    args = [
        x.to(device, None if name == "experts" else torch.float64).requires_grad_() for x in args
    ]
    assert_equals_loop(fused(fn, in_dims), fn, tuple(args), in_dims, rtol=1e-4, atol=1e-4)


def geometry(x, table, k):
    axis = F.normalize(torch.linalg.cross(x, table[k]), dim=0)
    frame = torch.stack([axis, x, torch.cat([x[1:], axis[:1]])])
    for step in range(k):
        entry, frame = (frame @ frame.T).trace().tanh(), frame.clone()
        frame[step % 3, 1] = entry
        while frame.norm() > 2:
            frame = frame * 0.7
    return frame @ x + x.dot(axis)


def special(x, table, k):
    y = x.sigmoid()
    parts = [y.erfinv(), x.erf(), y.lgamma(), y.digamma(), F.gelu(x), F.softplus(x), x.expm1()]
    return torch.stack([*parts, y.log1p(), y**x, x.atan2(y), y.acos(), x.sinh(), x.remainder(y)])


def scans_and_switches(x, table, k):
    def step(carry, row):
        return lw.switch(k % 2, [torch.sin, torch.tanh], (carry + row,)), carry.sum()

    carry, sums = lw.scan(step, x, table)
    return carry * sums[k]


@pytest.mark.parametrize("fn", [geometry, special, scans_and_switches])
def test_lane_programs(fn):
    x, table = (torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (37, 20))
    args, in_dims = (x, table, torch.randint(6, (37,))), (0, None, 0)
    assert_equals_loop(fused(fn, in_dims), fn, args, in_dims)
    assert summary(lw.vmap(fn, in_dims), *args) == "Kernels: 1. Library calls: 0. Fallbacks: 0."


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        torch.float16,
        torch.bfloat16,
        torch.int32,
        torch.int64,
        torch.uint8,
        torch.bool,
    ],
)
def test_dtypes_sizes_and_strides(dtype):
    def fn(x, y):
        return (x + y if x > y else x * y), x == y

    compiled, data = fused(fn), (torch.rand(2, 150, 3) * 7).floor().to(dtype)
    for x, y in [
        data[:, :1, 0],
        data[:, :, 1],
        (data[0, :67, 0].clone(), data[1, 0, 0].expand(67)),
    ]:
        assert_same(compiled(x, y), loop(fn)(x, y))
    assert [(x.shape, x.dtype) for x in compiled(*data[:, :0, 0])] == [
        ((0,), dtype),
        ((0,), torch.bool),
    ]


@pytest.mark.parametrize("name", "sum mean amin amax argmin argmax logsumexp softmax".split())
@pytest.mark.parametrize("rows", [2, 300])
def test_reductions_fuse_with_loops(name, rows):
    def distance(a, b):
        gap = (a - b).abs()
        while gap > 0.5:
            gap = gap / 2
        return gap

    def fn(a, b):
        i, j = lw.dims(2)
        result = getattr(lw.structured(distance)(a[i], b[j]), name)(j)
        return (result * b[j]).sum(j).order(i) if name == "softmax" else result.order(i)

    args = [torch.randn(n, dtype=torch.float64, requires_grad=True) for n in (rows, 500)]
    got, want = fused(fn, None)(*args), fn(*args)
    assert_same([got, *gradients(got, args)], [want, *gradients(want, args)])


def test_ties_and_nans_in_reductions():
    def fn(x):
        i, j = lw.dims(2)
        y = x[i, j] * 2
        return y.argmin(j).order(i), y.argmax(j).order(i), y.amax(j).order(i)

    x = torch.randint(3, (4, 700)).double()
    x[1, 300:302] = math.nan
    assert_same(fused(fn, None)(x), (x.argmin(1), x.argmax(1), x.amax(1) * 2))


def test_long_float32_sums_are_accurate():
    x = torch.full((1 << 22,), 0.1)
    assert_same(
        fused(lambda x: (x * x).sum(), None)(x), (x * x).double().sum().float(), rtol=2e-7, atol=0
    )


def test_draws_follow_the_seed():
    def walk(x):
        steps = 0
        while x.abs() < 3:
            x, steps = x + torch.randn(()), steps + 1
        return x, steps, torch.rand(2)

    compiled, start = fused(walk), torch.zeros(4000)
    first, second = compiled(start), compiled(start)
    torch.manual_seed(0)
    assert_same(compiled(start), first)
    assert not first[0].equal(second[0]) and first[2].unique().numel() > 7990
    # By Wald's identity, the mean number of steps is the mean square of where they end.
    assert abs(first[1].float().mean() / first[0].square().mean() - 1) < 0.06


def out_of_range(x, k):
    return x[k] if k != 0 else x[0]


def by_zero(x, k):
    return 6 // (k - 7)


def raising(x, k):
    if k > 5:
        raise KeyError("too large")
    return x


@pytest.mark.parametrize(
    ("fn", "error", "words"),
    [
        (out_of_range, IndexError, "out of"),
        (by_zero, RuntimeError, "ZeroDivision"),
        (raising, KeyError, "too large"),
    ],
)
def test_a_live_lane_raises_what_the_loop_would(fn, error, words, device):
    if fn is by_zero and device.type == "cuda":
        pytest.skip("torch itself does not raise there")
    compiled, x = fused(fn), torch.ones(40, 3)
    with pytest.raises(error, match=words) as raised:
        compiled(x, (torch.arange(40) == 33) * 7)
    assert "lane 33" in raised.value.__notes__[-1]
    assert_same(compiled(x, torch.ones(40).long()), loop(fn)(x, torch.ones(40).long()))


def test_a_gradient_through_a_million_steps():
    def fn(x, rate, count):
        for _ in range(count):
            x = torch.stack([x[0] * (1 + rate), x[1] + x[0].sin() * 0, x[2], x[3]])
        return x[0]

    x = torch.ones(3, 4, dtype=torch.float64, requires_grad=True)
    rate = torch.tensor(1e-6, dtype=torch.float64, requires_grad=True)
    counts = torch.tensor([0, 1_000_000, 3])
    fused(fn, (0, None, 0))(x, rate, counts).sum().backward()
    growth = (1 + rate.detach()) ** counts
    assert_same([x.grad[:, 0], rate.grad], [growth, (counts * growth / (1 + rate.detach())).sum()])


def test_a_shared_table_gets_the_sum_of_all_gradients():
    table, k = torch.ones(5, requires_grad=True), torch.arange(100_000) % 5
    fused(lambda k: table[k] * 0.1 if k else table[0] * 0)(k).sum().backward()
    assert_same(table.grad, torch.tensor([0.0, 2000, 2000, 2000, 2000]))


def test_gradients_at_the_bounds_are_those_of_this_torch():
    def fn(x, low):
        by_numbers = x.clamp(0, 1) + x.clamp(max=1) * 2 + x.clamp_min(0) * 4 + x.clamp_max(0) * 8
        return by_numbers, x.clamp(low, low + 1), x.clamp(min=low), x.fmax(low)

    x = torch.tensor([-1, 0, 0.5, 1, 2], requires_grad=True)
    assert_equals_loop(fused(fn), fn, (x, torch.zeros(5, requires_grad=True)))


def test_a_lane_that_ignores_a_library_call_sends_it_no_nan():
    def fn(x, weight):
        hidden = (weight @ (weight[0] * x)).tanh()
        return hidden.sum() if x < 9 else torch.zeros_like(x)

    x, weight = torch.tensor([0.1, math.nan, math.inf]), torch.randn(70, 70) / 9
    assert_equals_loop(fused(fn, (0, None)), fn, (x, weight.requires_grad_()), (0, None))
