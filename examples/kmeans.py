"""Reduces a photograph to a few colours by k-means, with no table of pixels against centres.

The default is Matplotlib's sample portrait of Grace Hopper, a public-domain US Navy photograph.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image

import lanewise as lw


@lw.compile(fullgraph=True)
def improve(pixels, centres):
    """One step of Lloyd's algorithm: each pixel's nearest centre, and the centres that follow."""
    pixel, centre, channel = lw.dims()
    colour, old = pixels[pixel, channel], centres[centre, channel]
    nearest = ((colour - old) ** 2).sum(channel).argmin(centre)
    is_member = nearest == centre
    count = is_member.sum(pixel)
    new = torch.where(is_member, colour, 0).sum(pixel) / count
    return nearest.order(pixel), torch.where(count > 0, new, old).order(centre, channel)


def draw(photograph, reduced, colours, path):
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    pictures = {"Photograph": photograph, f"{colours} colours": reduced}
    for axes, (title, picture) in zip(figure.subplots(1, 2), pictures.items(), strict=True):
        axes.imshow(picture.clamp(0, 1))
        axes.set(title=title, xticks=[], yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main(argv=None):
    sample = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", default=sample)
    parser.add_argument("--colours", type=int, default=12)
    parser.add_argument("--picture", type=Path, default=Path("build/kmeans.jpg"))
    options = parser.parse_args(argv)
    photograph = torch.tensor(np.asarray(Image.open(options.photograph).convert("RGB"))) / 255
    pixels = photograph.flatten(0, 1)
    torch.manual_seed(0)
    centres = pixels[torch.randperm(len(pixels))[: options.colours]]

    start, steps, moved = time.perf_counter(), 0, 1.0
    while moved > 1e-4:
        nearest, new = improve(pixels, centres)
        centres, moved, steps = new, (new - centres).abs().max(), steps + 1
    seconds, reduced = time.perf_counter() - start, centres[nearest]
    error = (reduced - pixels).square().mean().sqrt().item()
    print(f"{len(pixels):,} pixels, {steps} steps in {seconds:.2f} s, RMS error {error:.3f}")
    draw(photograph, reduced.view_as(photograph), options.colours, options.picture)
    print(f"Saved {options.picture}")
    return pixels, centres


if __name__ == "__main__":
    main()
