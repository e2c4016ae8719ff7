"""The one walk that the analyses of graphs and of lane programs share."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)
Edges = Iterable[tuple[Vertex, Vertex]]


def reachable(starts: Iterable[Vertex], edges: Edges[Vertex]) -> set[Vertex]:
    """The starts, and all that edges lead to from them."""
    targets: dict[Vertex, list[Vertex]] = {}
    for source, target in edges:
        targets.setdefault(source, []).append(target)
    found: set[Vertex] = set()
    pending = list(starts)
    while pending:
        if (vertex := pending.pop()) not in found:
            found.add(vertex)
            pending.extend(targets.get(vertex, ()))
    return found


def between(starts: Iterable[Vertex], ends: Iterable[Vertex], edges: Edges[Vertex]) -> set[Vertex]:
    """All that lies on a path from a start to an end."""
    edges = list(edges)
    return reachable(starts, edges) & reachable(ends, [(b, a) for a, b in edges])
