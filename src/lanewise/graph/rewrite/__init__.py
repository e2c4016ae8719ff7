"""Rewrites a graph into one that gives the same values with less work."""

from lanewise.graph.ir import Region
from lanewise.graph.rewrite.pruning import prune
from lanewise.graph.rewrite.record import Applied
from lanewise.graph.rewrite.sharing import share


def optimize(region: Region) -> tuple[Region, list[Applied]]:
    applied: list[Applied] = []
    return prune(share(region, applied), applied), applied
