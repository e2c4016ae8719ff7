"""A discrimination tree: finds the patterns that may match a term without trying the others.

See McCune, "Experiments with discrimination-tree indexing and path indexing for term retrieval".
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lanewise.unify.solve import unify
from lanewise.unify.specificity import NEW_VARIABLE, VALUE, head_and_parts, spell


@dataclass(slots=True, eq=False, repr=False)
class Index:
    """The patterns that begin with the symbols on the path to this node."""

    by_head: dict[Hashable, "Index"] = field(default_factory=dict)
    by_repeated_variable: dict[int, "Index"] = field(default_factory=dict)
    by_new_variable: "Index | None" = None
    entries: list = field(default_factory=list)

    def entries_for(self, pattern: Any) -> list:
        """The list, for the caller to fill, that belongs to patterns spelled like this one."""
        node = self
        for kind, label in spell(pattern)[0]:
            if kind == NEW_VARIABLE:
                node.by_new_variable = node = node.by_new_variable or Index()
            else:
                edges = node.by_head if kind == VALUE else node.by_repeated_variable
                node = edges.setdefault(label, Index())
        return node.entries

    def candidates(self, term: Any) -> Iterator:
        """Entries whose pattern may match a term with no variables, in ``ordering``'s order."""
        # The subterms still to match are a linked list, which the alternatives share.
        stack: list[tuple[Index, tuple | None, tuple]] = [(self, (term, None), ())]
        while stack:
            node, pending, bound = stack.pop()
            if pending is None:
                yield from node.entries
                continue
            term, rest = pending
            if node.by_new_variable:
                stack.append((node.by_new_variable, rest, (*bound, term)))
            for position in sorted(node.by_repeated_variable, reverse=True):
                if unify(bound[position], term) is not False:
                    stack.append((node.by_repeated_variable[position], rest, bound))
            if node.by_head:
                head, below = head_and_parts(term)
                if head in node.by_head:
                    for part in reversed(below):
                        rest = part, rest
                    stack.append((node.by_head[head], rest, bound))
