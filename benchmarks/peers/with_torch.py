"""PyTorch's own calls, ``torch.compile``, and control flow batched by hand."""

import math

import torch
import torch.nn.functional as F


def cdist(a, b):
    return lambda: torch.cdist(a, b).argmin(1)


def compiled_nearest(a, b):
    closest = torch.compile(lambda a, b: ((a[:, None] - b) ** 2).sum(-1).argmin(1))
    return lambda: closest(a, b)


def attention(q, k, v):
    return lambda: F.scaled_dot_product_attention(q, k, v)


def routed_experts(tokens, *, router, ups, downs):
    def run():
        choices = (tokens @ router.T).argmax(1)
        out = torch.empty_like(tokens)
        for expert, (up, down) in enumerate(zip(ups, downs, strict=True)):
            rows = (choices == expert).nonzero()[:, 0]
            out[rows] = (tokens[rows] @ up.T).relu() @ down.T
        return out

    return run


def compacted_equilibrium(xs, gains, weight):
    def run():
        out, rows = torch.empty_like(xs), torch.arange(len(xs))
        x, gain, z = xs, gains[:, None], torch.zeros_like(xs)
        while len(rows):
            new = torch.tanh(gain * (z @ weight.T) + x)
            done = (new - z).abs().amax(1) <= 1e-5
            z = new
            if done.any():
                out[rows[done]] = z[done]
                kept = (~done).nonzero()[:, 0]
                rows, x, gain, z = (t.index_select(0, kept) for t in (rows, x, gain, z))
        return out

    return run


# torch.compile has no loop that lanes leave at different times. Its users mask the lanes that are
# done, compile a few steps at once, and look between calls for any that are not.
_STEPS_A_CALL = 8


def _masked(step, start):
    """``step`` gives the next state, whose last member tells which lanes go on."""

    @torch.compile
    def steps(state):
        for _ in range(_STEPS_A_CALL):
            state = step(*state)
        return state

    def run():
        state = start()
        while state[-1].any():
            state = steps(state)
        return state[0]

    return run


def _everywhere(like):
    return torch.ones_like(like, dtype=torch.bool)


def mandelbrot(cx, cy):
    def step(steps, x, y, going):
        x, y, steps = x * x - y * y + cx, 2 * x * y + cy, steps + going
        return steps, x, y, going & (x * x + y * y <= 4) & (steps < 256)

    return _masked(step, lambda: (0 * cx.int(), 0 * cx, 0 * cy, _everywhere(cx)))


def kepler(mean, e):
    def step(x, steps, going):
        error = x - e * x.sin() - mean
        going = going & (error.abs() > 1e-5) & (steps < 50)
        return torch.where(going, x - error / (1 - e * x.cos()), x), steps + 1, going

    return _masked(step, lambda: (torch.full_like(e, math.pi), e.new_zeros(()), _everywhere(e)))


def van_der_pol(start, mu):
    def field(v):
        return torch.stack([v[:, 1], mu * (1 - v[:, 0] * v[:, 0]) * v[:, 1] - v[:, 0]], 1)

    def step(y, t, h, going):
        h = torch.minimum(h, 5 - t)
        size = h[:, None]
        k1 = field(y)
        k2 = field(y + size / 2 * k1)
        k3 = field(y + 0.75 * size * k2)
        proposal = y + size * (2 * k1 + 3 * k2 + 4 * k3) / 9
        error = (size * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * field(proposal)) / 72).abs().amax(1)
        accepted = going & (error <= 1e-4)
        y, t = torch.where(accepted[:, None], proposal, y), torch.where(accepted, t + h, t)
        return y, t, h * (0.9 * (1e-4 / (error + 1e-12)) ** (1 / 3)).clamp(0.2, 5), t < 5 - 1e-6

    return _masked(step, lambda: (start, 0 * mu, torch.full_like(mu, 0.01), _everywhere(mu)))
