"""Every name that rewritten code uses."""

from lanewise.control.merge import UNSET
from lanewise.control.structured.branches import (
    both,
    branch,
    check_handler,
    compare,
    either,
    finished,
    managed,
    negated,
    truth,
    verdict,
)
from lanewise.control.structured.callees import agreed, callee, element
from lanewise.control.structured.formulas import formula
from lanewise.control.structured.identity import identical
from lanewise.control.structured.loops import each, repeat
from lanewise.control.structured.state import bound
from lanewise.control.structured.stepping import exit_branch
from lanewise.control.structured.temporaries import applied, function

__all__ = [
    "UNSET",
    "agreed",
    "applied",
    "both",
    "bound",
    "branch",
    "callee",
    "check_handler",
    "compare",
    "each",
    "either",
    "element",
    "exit_branch",
    "finished",
    "formula",
    "function",
    "identical",
    "managed",
    "negated",
    "repeat",
    "truth",
    "verdict",
]
