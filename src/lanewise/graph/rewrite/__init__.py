"""Rewrites a graph into one that gives the same values with less work."""

from collections.abc import Sequence
from functools import partial

from lanewise.graph.ir import Region
from lanewise.graph.rewrite.algebra import IDENTITIES, fold_constants
from lanewise.graph.rewrite.attention import ATTENTION
from lanewise.graph.rewrite.contraction import CONTRACTIONS
from lanewise.graph.rewrite.hoisting import hoist
from lanewise.graph.rewrite.merging import merge_switches
from lanewise.graph.rewrite.pruning import prune
from lanewise.graph.rewrite.record import Applied
from lanewise.graph.rewrite.rules import Rule, apply_rules
from lanewise.graph.rewrite.sharing import share
from lanewise.graph.verify import InvalidGraph, verify

__all__ = ["Applied", "Rule", "optimize"]


def optimize(
    region: Region, rules: Sequence[Rule] = (), *, exact: bool = False
) -> tuple[Region, list[Applied]]:
    """``rules`` are the user's. With ``exact``, those that may change rounding are left out."""
    if wrong := [rule for rule in rules if not isinstance(rule, Rule)]:
        raise TypeError(f"a rewrite rule must be an lw.Rule, not {wrong[0]!r}")
    applied: list[Applied] = []
    # Attention goes before the contractions, which would take its two products apart.
    stages = [
        [r for r in stage if r.exact or not exact]
        for stage in ([*rules, *IDENTITIES], ATTENTION, CONTRACTIONS)
    ]
    for step in (
        fold_constants,
        share,
        *(step for stage in stages for step in (partial(apply_rules, rules=stage), prune)),
        hoist,
        share,
        merge_switches,
        prune,
    ):
        region = step(region, applied=applied)
    if rules:
        try:
            verify(region)
        except InvalidGraph as error:
            raise TypeError(f"one of {list(rules)} mixes types; add a guard: {error}") from None
    return region, applied
