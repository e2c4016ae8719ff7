"""Turns a graph into steps that run: fused kernels, torch calls and compacted control flow.

``prepare`` simplifies the graph, ``survey`` decides which axes are unrolled, ``obstacles`` finds
what no kernel computes, and ``cut`` decides what is stored and groups the rest into kernels.
``kernel`` lowers each group to a lane program, by the rules of ``elements``, ``reductions`` and
``flow``. ``sequence`` strings together the steps of ``launch``, ``host`` and ``compacted``.
"""

from lanewise.compiler.plan.sequence import Plan, plan
from lanewise.compiler.plan.steps import LaneFailed, Step

__all__ = ["LaneFailed", "Plan", "Step", "plan"]
