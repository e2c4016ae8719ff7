"""Rewrites a function's own control flow as calls, so that lanes that part ways can rejoin.

``source`` finds and rebuilds a function. ``statements`` and ``expressions`` rewrite its syntax
tree, by what ``liveness`` knows. The result calls ``runtime``, which gathers ``branches``,
``loops``, ``callees``, ``identity``, ``temporaries`` and ``formulas``. ``state`` is what they merge
where lanes rejoin.
"""

from lanewise.control.structured.decorator import structured
from lanewise.control.structured.source import prepared

__all__ = ["prepared", "structured"]
