"""Trains a mixture of experts whose routing is an ordinary Python index.

Each point runs only the one expert that the router picks for it.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

import lanewise as lw

ARMS, EXPERTS = 3, 6


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(2, EXPERTS)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, ARMS)) for _ in range(EXPERTS)
        )

    def forward(self, point):
        """The class scores of one point, and how much the router likes each expert for it."""
        gates = self.router(point).softmax(0)
        best = int(gates.argmax())
        return gates[best] * self.experts[best](point), gates


def spirals(count):
    arm, radius = torch.arange(count) % ARMS, 0.2 + 2.8 * torch.rand(count)
    angle = arm * (2 * torch.pi / ARMS) + 1.8 * radius + 0.2 * torch.randn(count)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm


def draw(batched, points, arms, path):
    side = torch.linspace(-3.2, 3.2, 200)
    scores, gates = batched(torch.cartesian_prod(side, side))
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    maps = {"Predicted arm": (scores, "Pastel1", 9), "Chosen expert": (gates, "Pastel2", 8)}
    for axes, (title, (values, colours, count)) in zip(
        figure.subplots(1, 2), maps.items(), strict=True
    ):
        axes.pcolormesh(
            side, side, values.argmax(1).view(200, 200).T, cmap=colours, vmin=0, vmax=count
        )
        axes.scatter(*points.T, c=arms, s=4, cmap="Set1", vmin=0, vmax=9)
        axes.set(title=title, aspect="equal", xticks=[], yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--picture", type=Path, default=Path("build/experts.png"))
    options = parser.parse_args(argv)
    torch.manual_seed(0)
    model = Mixture()
    batched, optimiser = lw.vmap(model), torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(options.steps):
        points, arms = spirals(512)
        scores, gates = batched(points)
        crowding = EXPERTS * gates.mean(0).square().sum()  # least when all experts get work
        optimiser.zero_grad()
        (F.cross_entropy(scores, arms) + 0.3 * crowding).backward()
        optimiser.step()

    with torch.no_grad():
        points, arms = spirals(1500)
        scores, gates = batched(points)
        accuracy = (scores.argmax(1) == arms).float().mean().item()
        load = gates.argmax(1).bincount(minlength=EXPERTS).tolist()
        print(f"Accuracy on new points: {accuracy:.1%}. Points for each expert: {load}")
        draw(batched, points, arms, options.picture)
    print(f"Saved {options.picture}")
    return accuracy


if __name__ == "__main__":
    main()
