"""Rewrite rules: patterns that ``lanewise.unify`` matches against the nodes of a graph."""

from __future__ import annotations

import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from lanewise.core.errors import user_line
from lanewise.graph.build import Builder, type_of
from lanewise.graph.ir import Node, Region
from lanewise.graph.rewrite.expressions import (
    ALONG_AXES,
    Axes,
    Expression,
    axes_for,
    built,
    number_in,
)
from lanewise.graph.rewrite.record import Applied
from lanewise.graph.walking import rebuild
from lanewise.ops.layout import broadcast
from lanewise.unify import Var, unify

MAX_CHAIN = 64  # rewrites of what other rewrites made
_MAX_SPELLINGS = 256
_COMMUTATIVE = frozenset("add mul minimum maximum eq ne bitwise_and bitwise_or bitwise_xor".split())

# A variable; ("constant", number); (op, operand, axes) for a reduction; or (op, *operands).
Term = Any


class Pattern:
    """A function of placeholders, with each commutative op taken in both orders."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.names = list(inspect.signature(function).parameters)
        root = function(*(Expression(None, Var(name)) for name in self.names))
        if not isinstance(root, Expression) or root.op is None:
            raise ValueError("a pattern must apply an op to its arguments, as lambda x: -(-x) does")
        self.op, self._terms = root.op, _spellings(root)
        if unused := [name for name in self.names if Var(name) not in _leaves(self._terms[0])]:
            raise ValueError(f"the pattern does not use its argument {unused[0]}; leave it out")

    def matches(self, node: Node) -> Iterator[list[Any]]:
        """For each way to match, the node or the axes that each argument stands for."""
        for term in self._terms if node.op == self.op else ():
            if (bindings := unify(term, _unfolded(node, term))) is not False:
                yield [bindings[Var(name)] for name in self.names]


def _spellings(part: Any) -> list[Term]:
    if not isinstance(part, Expression):
        return [("constant", _spelled(part))]
    if part.op is None:
        return [part.operands[0]]
    if part.op in ALONG_AXES:
        x, axes = part.operands
        axes = axes.operands[0] if isinstance(axes, Expression) else axes
        return [(part.op, term, axes) for term in _spellings(x)]
    operands = list(itertools.product(*map(_spellings, part.operands)))
    operands += [pair[::-1] for pair in operands] if part.op in _COMMUTATIVE else []
    if len(operands) > _MAX_SPELLINGS:
        raise ValueError(
            f"the pattern has over {_MAX_SPELLINGS} orders of operands; split the rule"
        )
    return [(part.op, *terms) for terms in operands]


def _spelled(number: Any) -> Any:
    """1 and 1.0 are the same to a pattern, but 0.0 and -0.0 are not."""
    is_exact = isinstance(number, float) or (isinstance(number, int) and abs(number) < 1 << 53)
    return repr(float(number) if is_exact else number)


def _leaves(term: Term) -> list[Any]:
    return [x for part in term for x in _leaves(part)] if isinstance(term, tuple) else [term]


def _unfolded(node: Node, like: Term) -> Term:
    """The node as a term, as deep as the pattern goes."""
    if isinstance(like, Var) or like[0] != node.op:
        return node
    if node.op == "constant":
        return "constant", _spelled(number_in(node))
    if node.op not in ALONG_AXES:
        return node.op, *map(_unfolded, node.args, like[1:])
    over, wanted = Axes(node.params["over"]), like[2]
    is_meant = not isinstance(wanted, Var) and over == Axes(
        axes_for(wanted, len(type_of(node.args[0]).shape))
    )
    return node.op, _unfolded(node.args[0], like[1]), wanted if is_meant else over


class Rule:
    """Puts ``replacement`` in place of ``pattern`` wherever ``guard`` holds.

    All three take the same arguments. The first two are written with torch's pointwise ops,
    reductions and ``@``. A matched tensor has ``dtype``, ``shape``, ``dims``, and ``value`` if it
    is a constant. ``exact`` is a promise that the rule does not change rounding.
    """

    def __init__(
        self,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        guard: Callable[..., bool] | None = None,
        *,
        exact: bool = False,
        name: str | None = None,
    ) -> None:
        self.name, self.exact = name or f"the rule at {user_line()}", exact
        self._pattern, self._replacement, self._guard = Pattern(pattern), replacement, guard

    def __repr__(self) -> str:
        return f"Rule({self.name!r})"

    def _apply(self, node: Node, builder: Builder) -> Node | None:
        for match in self._pattern.matches(node):
            given = [Expression(None, x) if isinstance(x, Node) else x for x in match]
            if self._guard is None or self._guard(*given):
                result, kind = self._replacement(*given), type_of(node)
                if isinstance(result, Expression):
                    return built(result, builder)
                if not isinstance(result, int | float):
                    raise TypeError(f"{self.name} gives {result!r}, not a tensor or a number")
                return builder.constant(result, kind.dtype, kind.device)
        return None


class NodeRule(Rule):
    """A built-in rule whose ``make(builder, node, *match)`` builds nodes, or declines with None."""

    def _apply(self, node: Node, builder: Builder) -> Node | None:
        made = (self._replacement(builder, node, *match) for match in self._pattern.matches(node))
        return next(filter(None, made), None)


def apply_rules(region: Region, rules: Sequence[Rule], applied: list[Applied]) -> Region:
    """From the inputs onwards, in branches and loops too, until no rule matches."""
    by_op: dict[str, list[Rule]] = defaultdict(list)
    for rule in rules:
        by_op[rule._pattern.op].append(rule)

    def visit(chain: tuple[Rule, ...], node: Node, nodes: list[Node]) -> Node:
        for rule in by_op.get(node.op, ()):
            builder = Builder(node.source)
            if (new := rule._apply(node, builder)) is None:
                continue
            if len(chain) == MAX_CHAIN:
                names = ", ".join(dict.fromkeys(link.name for link in chain[MAX_CHAIN // 2 :]))
                raise RuntimeError(
                    f"rewriting {node.source} goes round in a cycle of: {names}; add a guard, so "
                    "that a rule does not match what it or another has made"
                )
            applied.append(Applied(rule.name, node.source, rule.exact))
            made = builder.region([_fitted(builder, new, node, rule)])
            made = rebuild(made, partial(visit, (*chain, rule)), {})
            nodes += made.nodes
            return made.results[0]
        nodes.append(node)
        return node

    return rebuild(region, partial(visit, ()), {})


def _fitted(builder: Builder, new: Node, old: Node, rule: Rule) -> Node:
    got, wanted = type_of(new), type_of(old)
    try:
        fits = broadcast([got.shape, wanted.shape]) == wanted.shape
    except RuntimeError:
        fits = False
    if not fits or got.dtype != wanted.dtype or not set(got.dims) <= set(wanted.dims):
        one, other = (f"{x.dtype}{list(x.shape)} with dims {x.dims}" for x in (got, wanted))
        raise TypeError(f"at {old.source} {rule.name} puts {one} in place of {other}; add a guard")
    return builder.widened_in_place(builder.expand(new, wanted.shape), wanted.dims)
