"""Seeded random functions of one lane, which can be built as lane programs or run on tensors."""

import random

import torch

from tests.compiler.reference import torch_function

UNARY = ["sin", "tanh", "sqrt", "abs", "neg", "log", "relu", "sigmoid", "detach", "floor"]
BINARY = ["add", "add", "sub", "mul", "mul", "div", "minimum", "maximum"]
NUMBERS = [0.0, -0.0, 1.0, -1.0, 2.0, 0.3]


class Eager:
    """Has the methods of a ``Builder``, but computes one lane with torch."""

    def const(self, number, dtype):
        return torch.tensor(number, dtype=dtype)

    def apply(self, op, *args):
        name = {"and": "logical_and", "or": "logical_or", "not": "logical_not"}.get(op, op)
        return torch_function(name)(*args)

    def select(self, test, if_true, otherwise):
        return if_true if test else otherwise

    def branch(self, test, if_true, otherwise):
        return if_true() if test else otherwise()

    def loop(self, state, body):
        again = True
        while again:
            again, *state = body(*state)
        return state

    def repeat(self, count, state, body):
        for step in range(count):
            state = body(torch.tensor(step), *state)
        return state


def random_function(seed):
    """``function(b, *float64s)``. Each block has its own seed, so it is the same on each run."""

    def test(b, rng, floats, bools):
        compared = b.apply(rng.choice(["lt", "le", "ne"]), rng.choice(floats), rng.choice(floats))
        kind = rng.randrange(6)
        if kind < 2:
            return b.apply(["and", "or"][kind], compared, rng.choice(bools))
        return [b.apply("not", rng.choice(bools)), rng.choice(bools), compared, compared][kind - 2]

    def block(b, seed, floats, bools, depth):
        """Two floats and a bool."""
        rng, floats, bools = random.Random(seed), list(floats), list(bools)

        def pick():
            return rng.choice(floats[-4:] if rng.random() < 0.6 else floats)

        for _ in range(rng.randrange(7, 10) if depth == 2 else rng.randrange(5)):
            kind = rng.randrange(11 if depth else 8)
            if kind < 2:
                floats.append(b.apply(rng.choice(UNARY), pick()))
            elif kind < 5:
                floats.append(b.apply(rng.choice(BINARY), pick(), pick()))
            elif kind == 5:
                number = b.const(rng.choice(NUMBERS), torch.float64)
                floats.append(b.apply(rng.choice(BINARY), *rng.sample([pick(), number], 2)))
            elif kind == 6:
                bools.append(test(b, rng, floats, bools))
            elif kind == 7:
                floats.append(b.select(test(b, rng, floats, bools), pick(), pick()))
            else:
                control = [branch, loop, repeat][kind - 8]
                *results, flag = control(b, rng, [pick(), pick()], floats, bools, depth - 1)
                floats += results
                bools.append(flag)
        return [floats[-1], pick(), test(b, rng, floats, bools)]

    def branch(b, rng, state, floats, bools, depth):
        first, second = rng.random(), rng.random()
        return b.branch(
            test(b, rng, floats, bools),
            lambda: block(b, first, floats, bools, depth),
            lambda: block(b, second, floats, bools, depth),
        )

    def loop(b, rng, state, floats, bools, depth):
        """As a tracer writes ``for _ in range(4)`` with a ``break``."""
        seed, style = rng.random(), rng.randrange(3)
        zero, one, limit = (b.const(n, torch.int64) for n in (0, 1, 4))

        def body(x, y, broke, count):
            new_x, new_y, stop = block(b, seed, [*floats, y, x], [*bools, broke], depth)
            if style:
                new_y = b.select(stop, *((new_y, y) if style == 1 else (y, new_y)))
            count = b.select(stop, count, b.apply("add", count, one))
            (again,) = b.branch(stop, lambda: [bools[0]], lambda: [b.apply("lt", count, limit)])
            return [again, new_x, new_y, stop, count]

        return b.loop([*state, bools[0], zero], body)[:3]

    def repeat(b, rng, state, floats, bools, depth):
        seed, style = rng.random(), rng.randrange(3)

        def body(step, x, y, flag):
            if style == 0:
                return block(b, seed, [*floats, y, x], [*bools, flag], depth)
            new_x, term, flag = block(b, seed, [*floats, x], [*bools, flag], depth)
            if style == 1:
                return [new_x, b.apply("add", y, term), flag]
            return [new_x, b.select(b.apply("lt", term, y), term, y), flag]

        return b.repeat(b.const(rng.randrange(4), torch.int64), [*state, rng.choice(bools)], body)

    def function(b, *inputs):
        bools = [b.const(False, torch.bool), b.apply("lt", *inputs[:2])]
        return block(b, seed, inputs, bools, 2)

    return function


def random_inputs(seed, count):
    """Three rows, in which ties and zeros are common."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(3, count, generator=generator, dtype=torch.float64) + 0.5
    inputs[:, ::3] = inputs[:, ::3].round()
    return inputs
