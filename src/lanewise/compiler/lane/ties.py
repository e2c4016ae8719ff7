"""Prepares the maxima and minima that ``for`` loops run up, whose ties share a gradient evenly.

A step cannot know how many ties are to come. So the loop runs again to count them, and once more to
sum them; their mean is attached to the result as its way back. None of the three needs a tape.
"""

from collections.abc import Callable, Sequence

import torch

from lanewise.compiler.lane.builder import Builder, Scalar
from lanewise.compiler.lane.program import EFFECTS, Block, Program, Statement, Value
from lanewise.compiler.lane.rewriter import Rewriter

# ``attach(value, surrogate)`` is the value, with the surrogate's gradient. It ends in ``reverse``.
ATTACH = "attach"
_RUNNING = ("running_max", "running_min")


def share_ties(program: Program) -> Program:
    runs_up = any(statement.op in _RUNNING for statement in program.body.walk())
    return _Sharer().rewrite(program) if runs_up else program


def _chain(block: Block, start: Value) -> set[Value]:
    """The values that hold the extreme so far, if a block's parameter does. Else none."""
    chain, links = {start}, 0

    def follow(block: Block) -> None:
        nonlocal links
        for statement in block.statements:
            if statement.op in _RUNNING and statement.args[0] in chain:
                chain.update(statement.results)
                links += 1
            for inner in statement.blocks:
                if statement.op == "for":
                    pairs = zip(statement.args, inner.params, strict=True)
                    chain.update(param for arg, param in pairs if arg in chain)
                follow(inner)
                ends = zip(reversed(inner.yields), reversed(statement.results), strict=False)
                chain.update(result for last, result in ends if last in chain)

    follow(block)
    return chain if links else set()


class _Sharer(Rewriter):
    def __init__(self, builder: Builder | None = None) -> None:
        super().__init__(builder)
        self.settled: set[Value] = set()

    def statement(self, statement: Statement, args: list[Scalar]) -> Sequence[Scalar]:
        if statement.op != "for":
            return self.plain(statement, args)
        (body,) = statement.blocks
        chains = {
            slot: chain
            for slot, param in enumerate(body.params[1:])
            if param.dtype.is_floating_point and param not in self.settled
            if (chain := _chain(body, param))
        }
        if not chains:
            return self.plain(statement, args)
        members = set().union(*chains.values())
        self.settled |= members
        results = list(self.plain(statement, args))
        for slot in chains:
            results[slot] = self.builder.apply("detach", results[slot])
        extremes = {value: results[slot] for slot, chain in chains.items() for value in chain}
        zero = self.builder.const(0, torch.float64)
        state = [zero if slot in chains else arg for slot, arg in enumerate(args, -1)]
        counts, sums = (
            _Summer(self, extremes, term).plain(statement, state)
            for term in (lambda x: zero + 1, lambda x: x.cast(torch.float64))
        )
        self.settled -= members
        for slot in chains:
            mean = (sums[slot] / counts[slot]).cast(results[slot].dtype)
            results[slot] = self.builder.apply(ATTACH, results[slot], mean)
        return results

    def plain(self, statement: Statement, args: list[Scalar]) -> Sequence[Scalar]:
        """A copy, whose types follow from those of its operands."""
        b, blocks = self.builder, statement.blocks
        if statement.op == "for":
            return b.repeat(args[0], args[1:], lambda *params: self.inline(blocks[0], params))
        if statement.op == "if":
            sides = [self.block(block) for block in blocks]
            return b.emit(
                "if", args, [y.dtype for y in sides[0].yields], statement.attribute, sides
            )
        return super().statement(statement, args)


class _Summer(_Sharer):
    """Copies a loop so that its chains add up a term for each element that equals their extreme."""

    def __init__(
        self, parent: _Sharer, extremes: dict[Value, Scalar], term: Callable[[Scalar], Scalar]
    ) -> None:
        super().__init__(parent.builder)
        self.copies, self.settled = parent.copies, parent.settled
        self.extremes, self.term = extremes, term

    def statement(self, statement: Statement, args: list[Scalar]) -> Sequence[Scalar]:
        if statement.op in EFFECTS:
            return []
        if statement.op in _RUNNING and statement.args[0] in self.extremes:
            total, x = args
            is_tie = x.eq(self.extremes[statement.args[0]])
            return [total + self.builder.select(is_tie, self.term(x), 0)]
        return super().statement(statement, args)
