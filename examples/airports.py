"""Vincenty's inverse geodesic, written for one pair of points and run on real airports.

Times the Python loop, eager dims and the compiled kernel on all pairs of some airports, checks the
distances against pyproj, finds every IATA airport's nearest neighbour and draws a map of them.
"""

import argparse
import math
import time
from pathlib import Path
from typing import NamedTuple

import torch

import lanewise as lw

# The WGS 84 ellipsoid, in metres.
EQUATORIAL_RADIUS = 6378137.0
FLATTENING = 1 / 298.257223563
POLAR_RADIUS = EQUATORIAL_RADIUS * (1 - FLATTENING)

MOST_STEPS = 200
TOLERANCE = 1e-3  # metres from pyproj


@lw.structured
def vincenty(lat1, lon1, lat2, lon2):
    """The metres between two points given in radians, or NaN if the iteration does not converge."""
    f = FLATTENING
    u1, u2 = torch.atan((1 - f) * lat1.tan()), torch.atan((1 - f) * lat2.tan())
    sin_u1, cos_u1, sin_u2, cos_u2 = u1.sin(), u1.cos(), u2.sin(), u2.cos()
    apart = lon2 - lon1
    turn = apart
    for _ in range(MOST_STEPS):
        sin_turn, cos_turn = turn.sin(), turn.cos()
        east, north = cos_u2 * sin_turn, cos_u1 * sin_u2 - sin_u1 * cos_u2 * cos_turn
        sin_arc = (east * east + north * north).sqrt()
        if sin_arc == 0:  # the points coincide
            return torch.zeros_like(turn)
        cos_arc = sin_u1 * sin_u2 + cos_u1 * cos_u2 * cos_turn
        arc = torch.atan2(sin_arc, cos_arc)
        sin_azimuth = cos_u1 * cos_u2 * sin_turn / sin_arc
        cos2_azimuth = 1 - sin_azimuth * sin_azimuth
        # Along the equator, the middle of the arc does not matter.
        cos_middle = torch.zeros_like(arc)
        if cos2_azimuth != 0:
            cos_middle = cos_arc - 2 * sin_u1 * sin_u2 / cos2_azimuth
        c = f / 16 * cos2_azimuth * (4 + f * (4 - 3 * cos2_azimuth))
        bend = cos_middle + c * cos_arc * (2 * cos_middle * cos_middle - 1)
        previous, turn = turn, apart + (1 - c) * f * sin_azimuth * (arc + c * sin_arc * bend)
        if (turn - previous).abs() < 1e-12:
            return arc_length(arc, sin_arc, cos_arc, cos_middle, cos2_azimuth)
    return torch.full_like(turn, math.nan)


def arc_length(arc, sin_arc, cos_arc, cos_middle, cos2_azimuth):
    """The metres on the ellipsoid that an arc of the auxiliary sphere stands for."""
    u2 = cos2_azimuth * ((EQUATORIAL_RADIUS / POLAR_RADIUS) ** 2 - 1)
    a = 1 + u2 / 16384 * (4096 + u2 * (-768 + u2 * (320 - 175 * u2)))
    b = u2 / 1024 * (256 + u2 * (-128 + u2 * (74 - 47 * u2)))
    square = cos_middle * cos_middle
    third = b / 6 * cos_middle * (4 * sin_arc * sin_arc - 3) * (4 * square - 3)
    shortfall = b * sin_arc * (cos_middle + b / 4 * (cos_arc * (2 * square - 1) - third))
    return POLAR_RADIUS * a * (arc - shortfall)


def all_pairs(lat, lon):
    i, j = lw.dims(2)
    return vincenty(lat[i], lon[i], lat[j], lon[j]).order(i, j)


def nearest_neighbours(lat, lon):
    """Each point's nearest other point, and its distance. Compiled, it stores no table of pairs."""
    i, j = lw.dims(2)
    metres = vincenty(lat[i], lon[i], lat[j], lon[j])
    metres = torch.where((i == j) | metres.isnan(), math.inf, metres)
    return metres.argmin(j).order(i), metres.amin(j).order(i)


class Airports(NamedTuple):
    codes: list[str]
    cities: list[str]
    lat: torch.Tensor  # radians
    lon: torch.Tensor


def load_airports(count=None):
    """Those with an IATA code from west to east, or a seeded sample of them."""
    import airportsdata

    rows = list(airportsdata.load("IATA").values())
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    rows = sorted((rows[n] for n in order[:count].tolist()), key=lambda row: row["lon"])
    degrees = torch.tensor([[row[key] for row in rows] for key in ("lat", "lon")], dtype=float)
    cities = [row["city"] or row["name"] for row in rows]
    return Airports([row["iata"] for row in rows], cities, *degrees.deg2rad())


def by_pyproj(lat1, lon1, lat2, lon2):
    import pyproj

    points = [x.contiguous().numpy() for x in torch.broadcast_tensors(lon1, lat1, lon2, lat2)]
    return torch.from_numpy(pyproj.Geod(ellps="WGS84").inv(*points, radians=True)[2])


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def check(what, got, want):
    worst = float((got - want).abs().max())
    print(f"  {what}: within {worst * 1000:.3f} mm")
    if not worst <= TOLERANCE:
        raise SystemExit(f"{what} differ by more than {TOLERANCE * 1000:g} mm")


def race(airports, sample):
    """The distances between all pairs, after timing and checking three ways to find them."""
    codes, _, lat, lon = airports
    pairs = len(codes) ** 2
    print(f"Geodesics between all {pairs:,} pairs of {len(codes):,} airports")
    chosen = torch.randint(len(codes), (sample, 2), generator=torch.Generator().manual_seed(0))
    plain = vincenty.__wrapped__
    looped, loop_time = timed(
        lambda: torch.stack([plain(lat[a], lon[a], lat[b], lon[b]) for a, b in chosen.tolist()])
    )
    loop_time *= pairs / sample
    eager, eager_time = timed(all_pairs, lat, lon)
    compiled = lw.compile(all_pairs, fullgraph=True)
    metres, first_time = timed(compiled, lat, lon)
    kernel_time = min(timed(compiled, lat, lon)[1] for _ in range(3))
    for name, seconds, remark in [
        ("Python loop", loop_time, f"scaled up from {sample:,} pairs"),
        ("eager dims", eager_time, f"{loop_time / eager_time:,.0f} times the loop's speed"),
        ("fused kernel", kernel_time, f"{loop_time / kernel_time:,.0f} times the loop's speed"),
        ("its first call", first_time, "with tracing and compilation"),
    ]:
        print(f"  {name:<16}{seconds:9.3f} s   {remark}")

    exact, stuck = by_pyproj(lat[:, None], lon[:, None], lat, lon), metres.isnan()
    check("kernel and pyproj", metres[~stuck], exact[~stuck])
    check("kernel and eager dims", metres.nan_to_num(), eager.nan_to_num())
    check("kernel and loop", metres[tuple(chosen.T)].nan_to_num(), looped.nan_to_num())
    failures = stuck.triu().nonzero().tolist()
    print(f"  Near-antipodal pairs that do not converge in {MOST_STEPS} steps: {len(failures)}")
    for a, b in failures:
        print(f"    {codes[a]} to {codes[b]}, {exact[a, b] / 1000:,.1f} km by pyproj")
    return failures


def find_neighbours(airports):
    codes, cities, lat, lon = airports
    print(f"\nNearest neighbours among {len(codes):,} airports")
    search = lw.compile(nearest_neighbours, fullgraph=True)
    (nearest, metres), seconds = timed(search, lat, lon)
    print(f"  {len(codes) ** 2:,} geodesics in {seconds:.2f} s, with no table of them")
    check("kernel and pyproj", metres, by_pyproj(lat, lon, lat[nearest], lon[nearest]))
    print("  The most remote:")
    for a in metres.topk(5).indices.tolist():
        b = nearest[a]
        print(f"    {codes[a]} {cities[a]}: {metres[a] / 1000:,.0f} km to {codes[b]} {cities[b]}")
    return nearest, metres


def draw(airports, nearest, metres, sample, failures, path):
    """Maps each airport's way to its nearest neighbour, in the Equal Earth projection."""
    import numpy as np
    import pyproj
    from matplotlib.collections import LineCollection
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    project, geod = pyproj.Proj("+proj=eqearth +R=1"), pyproj.Geod(ellps="WGS84")
    lon, lat, km = airports.lon.rad2deg().numpy(), airports.lat.rad2deg().numpy(), metres / 1000
    night, ink, accent = "#0a0f1e", "#d5dbea", "#4fd8eb"

    def route(a, b):
        ends = {"initial_idx": 0, "terminus_idx": 0}
        lons, lats = np.array(geod.npts(lon[a], lat[a], lon[b], lat[b], 24, **ends)).T
        lons[1:][abs(np.diff(lons)) > 180] = np.nan  # a break at the edge of the map
        return np.column_stack(project(lons, lats))

    figure = Figure(figsize=(16, 9), facecolor=night)
    axes = figure.add_axes((0.01, 0.08, 0.98, 0.83), aspect="equal")
    axes.set_axis_off()
    across = np.linspace(-1, 1, 91)
    grid = [(np.full(91, x), 90 * across) for x in range(-180, 181, 30)]
    grid += [(180 * across, np.full(91, y)) for y in range(-90, 91, 30)]
    for line in grid:
        axes.plot(*project(*line), color="#1b2440", linewidth=0.6, zorder=0)

    shades = {"cmap": "plasma_r", "norm": LogNorm(10, 10_000)}
    routes = [route(a, b) for a, b in enumerate(nearest.tolist())]
    axes.add_collection(LineCollection(routes, array=km.numpy(), linewidths=0.9, **shades))
    x, y = project(lon, lat)
    dots = axes.scatter(x, y, c=km.numpy(), s=2 + km.numpy() / 70, linewidths=0, **shades)
    for a in km.topk(min(8, len(km))).indices.tolist():
        label = f"{airports.cities[a]}\n{km[a]:,.0f} km"
        place = {"xytext": (0, -7), "textcoords": "offset points", "ha": "center", "va": "top"}
        axes.annotate(label, (x[a], y[a]), color=ink, fontsize=9, **place)
    ends = sorted({end for pair in failures for end in pair})
    stuck = project(sample.lon[ends].rad2deg().numpy(), sample.lat[ends].rad2deg().numpy())
    label = f"has an antipode among {len(sample.codes):,} sampled airports, where Vincenty fails"
    axes.scatter(*stuck, s=45, facecolors="none", edgecolors=accent, linewidths=0.8, label=label)
    figure.legend(loc=(0.57, 0.045), frameon=False, labelcolor=ink, fontsize=11)

    bar = figure.colorbar(dots, figure.add_axes((0.1, 0.06, 0.3, 0.014)), location="bottom")
    bar.set_ticks([10, 100, 1000], labels=["10 km", "100 km", "1,000 km"])
    bar.ax.set_xlim(10, max(1000, float(km.max())))
    bar.ax.tick_params(which="both", colors=ink)
    title = {"color": ink, "ha": "center"}
    figure.text(0.5, 0.955, "How far is the next airport?", fontsize=22, **title)
    subtitle = f"{len(km):,} airports, each joined to the nearest of {len(km) - 1:,} others"
    figure.text(0.5, 0.922, subtitle, fontsize=12, **title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--airports", type=int, default=1024, help="for the table of all pairs")
    parser.add_argument("--neighbours", type=int, help="airports to search among (default: all)")
    parser.add_argument("--sample", type=int, default=300, help="pairs for the Python loop")
    parser.add_argument("--picture", type=Path, default=Path("build/airports.png"))
    options = parser.parse_args(argv)
    if min(options.airports, options.neighbours or 5) < 5 or options.sample < 1:
        parser.error("it takes at least 5 airports and a sample of at least 1 pair")
    sample, everywhere = load_airports(options.airports), load_airports(options.neighbours)
    failures = race(sample, options.sample)
    draw(everywhere, *find_neighbours(everywhere), sample, failures, options.picture)
    print(f"\nSaved {options.picture}")


if __name__ == "__main__":
    main()
