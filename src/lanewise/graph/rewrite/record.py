"""What the rewriter reports of its work."""

from typing import NamedTuple

from lanewise.core.errors import Source


class Applied(NamedTuple):
    """One use of a rule, at a line of the user's. An inexact rule may change rounding."""

    rule: str
    source: Source | None
    exact: bool
