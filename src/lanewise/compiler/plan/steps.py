"""What every step of a plan has in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from lanewise.core.dim import Dim
from lanewise.core.errors import Source
from lanewise.graph.ir import Node

# The data of each stored node, with an axis for each of its dims; or a Python number; or, for a
# node with several results, a list of their values.
Values = dict[Any, Any]

# In a compacted branch or loop, the dims that stand for those whose sizes vary from run to run.
Live = Mapping[Dim, Dim]


class LaneFailed(Exception):
    """A lane raised, divided an integer by zero or indexed out of range."""


class Step:
    """One thing that a plan does.

    ``kind`` is "kernel"; "library", a torch call by design; "fallback", a torch call for want of
    a kernel; or "compacted", a branch or loop that runs ``steps`` on only its live lanes. All but
    kernels have a ``reason``.
    """

    kind: str
    nodes: Sequence[Node]
    reason = ""
    reads: Sequence[Node]

    @property
    def sources(self) -> list[Source]:
        """The user's lines, in order."""
        inner = (n for node in self.nodes for region in node.regions for n in region.walk())
        nodes = (*self.nodes, *inner) if self.kind == "kernel" else self.nodes
        return sorted({node.source for node in nodes if node.source})

    @property
    def steps(self) -> list["Step"]:
        return []

    def code(self) -> str | None:
        """A kernel's generated code."""
        return None

    def __call__(self, values: Values, live: Live) -> None:
        raise NotImplementedError
