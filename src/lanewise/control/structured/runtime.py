"""Every name that rewritten code uses."""

from lanewise.control.merge import UNSET
from lanewise.control.structured.branches import (
    as_bool,
    both,
    branch,
    check_handler,
    compare,
    either,
    negated,
)
from lanewise.control.structured.callees import agreed, callee, element
from lanewise.control.structured.loops import each, repeat
from lanewise.control.structured.state import bound

__all__ = [
    "UNSET",
    "agreed",
    "as_bool",
    "both",
    "bound",
    "branch",
    "callee",
    "check_handler",
    "compare",
    "each",
    "either",
    "element",
    "negated",
    "repeat",
]
