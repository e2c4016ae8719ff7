"""Random chains of views, copies and branches, with a last write that shows which is which."""

import os
import random

import pytest
import torch

import lanewise as lw
from tests.fuzz.programs import Program
from tests.oracle import assert_same, loop

PROGRAMS = int(os.environ.get("PROGRAMS", 400)) // 10


def _step(rng, shape):
    steps = "y * 1|y.contiguous()|y.reshape(-1)|y[None]|y.flatten()|y.detach()|y.view(-1)".split(
        "|"
    )
    if shape:
        axis = rng.randrange(len(shape))
        indices = ["::2", "0"]
        if shape[axis] > 1:
            window = f"k % 2 : k % 2 + {shape[axis] - 1}"
            indices += ["k % 2", "k % 2", window, window, "torch.stack([k % 2, k * 0])"]
        steps += [f"y[{':, ' * axis}{index}]" for index in indices]
        steps += [f"y.transpose({axis}, {rng.randrange(len(shape))})"] * 3
        steps += [f"y.flip({axis})", f"y.sum({axis})", f"y.flatten({axis})"]
    return rng.choice(steps)


def _source(rng, example):
    lines, kept, indent = ["y = x"], ["x"], ""
    for number in range(rng.randint(2, 5)):
        step = _step(rng, example.shape)
        try:
            example = eval(step, {"torch": torch, "y": example, "k": torch.tensor(0)})
        except RuntimeError:  # a view that the strides do not allow
            continue
        lines.append(f"{indent}y = {step}" + (f" if k > 1 else {step}" * (rng.random() < 0.2)))
        if not indent:
            kept.append(f"v{number}")
            lines.append(f"v{number} = y")
            if rng.random() < 0.25:
                lines.append("if k % 3 > 0:")
                indent = "    "
    lines += [f"{indent}y.mul_(3)", f"return [{', '.join(f'{name} * 1' for name in kept)}]"]
    return "def program(x, k):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.filterwarnings("ignore::lanewise.FallbackWarning")
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_a_write_reaches_what_it_does_in_the_loop(seed):
    rng = random.Random(seed)
    x, k, in_dims = torch.arange(1.0, 257).view(4, 4, 4, 4), torch.arange(4), (rng.randrange(4), 0)
    source = _source(rng, x.select(in_dims[0], 0))
    fn = Program(source, (x, k)).function
    print(source)
    want = loop(fn, in_dims)(x.clone(), k)
    batched = lw.vmap(fn, in_dims)
    for run in (batched, lw.vmap(lw.structured(fn), in_dims), lw.compile(batched)):
        assert_same(run(x.clone(), k), want)
    if "detach" not in source:

        def loss(x, k):
            parts = fn(x * 1, k)
            return sum((y * y * torch.arange(y.numel()).view(y.shape).cos()).sum() for y in parts)

        each = torch.func.grad(loss)
        assert_same(lw.vmap(each, in_dims)(x.double(), k), loop(each, in_dims)(x.double(), k))
