"""Fits the damping of a Van der Pol oscillator through an adaptive ODE solver.

Each observation is one lane, and takes as many solver steps as its own accuracy needs. The solver
and its gradient are one kernel each, and neither has a bound on the steps.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

import lanewise as lw

TRUE_DAMPING, NOISE, TOLERANCE = 2.5, 0.1, 1e-6


def state_at(end, y, damping):
    """Where the oscillator that starts at ``y`` is at time ``end``, by Bogacki and Shampine."""

    def field(v):
        return torch.stack([v[1], damping * (1 - v[0] * v[0]) * v[1] - v[0]])

    t, h = torch.zeros_like(end), torch.full_like(end, 0.01)
    while t < end:
        h = torch.minimum(h, end - t)
        k1 = field(y)
        k2 = field(y + h / 2 * k1)
        k3 = field(y + 0.75 * h * k2)
        proposal = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        error = (h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * field(proposal)) / 72).abs().max()
        if error <= TOLERANCE:
            t, y = t + h, proposal
        # The step size is the solver's business, so no gradient goes through it.
        h = h * (0.9 * (TOLERANCE / (error.detach() + 1e-15)) ** (1 / 3)).clamp(0.2, 5)
    return y


solve = lw.compile(lw.vmap(state_at, (0, None, None)), fullgraph=True)


def draw(times, observed, start, guesses, path):
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    curve, history = figure.subplots(1, 2, width_ratios=(2, 1))
    curve.plot(times, observed, ".", color="#999999", markersize=3, label="observed")
    for name, damping in (("first guess", guesses[0]), ("fitted", guesses[-1])):
        path_taken = solve(times, start, times.new_tensor(damping))
        curve.plot(times, path_taken[:, 0], label=f"{name}: {damping:.3f}")
    curve.set(xlabel="time", ylabel="position")
    curve.legend()
    history.plot(guesses)
    history.axhline(TRUE_DAMPING, color="#999999", linestyle="--")
    history.set(xlabel="step of Adam", ylabel="damping")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, default=Path("build/oscillator.png"))
    options = parser.parse_args(argv)
    torch.manual_seed(0)
    times = torch.linspace(0, 8, 512, dtype=torch.float64)
    start = times.new_tensor([2.0, 0.0])
    observed = solve(times, start, times.new_tensor(TRUE_DAMPING))[:, 0]
    observed += NOISE * torch.randn_like(observed)

    damping = times.new_tensor(1.0, requires_grad=True)
    optimiser, guesses = torch.optim.Adam([damping], 0.08, (0.7, 0.99)), [damping.item()]
    for _ in range(100):
        optimiser.zero_grad()
        (solve(times, start, damping)[:, 0] - observed).square().mean().backward()
        optimiser.step()
        guesses.append(damping.item())
    print(f"Fitted damping {guesses[-1]:.3f}; the noisy data came from {TRUE_DAMPING}")
    draw(times, observed, start, guesses, options.picture)
    print(f"Saved {options.picture}")
    return guesses[-1]


if __name__ == "__main__":
    main()
