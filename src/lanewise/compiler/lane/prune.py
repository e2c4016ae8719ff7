"""Removes what no effect depends on: statements, loop state, results of branches, taped values."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import compress

from lanewise.compiler.lane.program import EFFECTS, Block, Program, Statement, Value

Item = Value | Statement


def prune(program: Program) -> tuple[Program, set[Item]]:
    """The program without its dead code, and the values and statements that something needs."""
    pruner = _Pruner(program.body)
    return replace(program, body=pruner.block(program.body, (), ())), pruner.live


class _Pruner:
    def __init__(self, body: Block) -> None:
        self.needs: dict[Item, tuple[Item, ...]] = {}
        self.pushes: dict[object, Statement] = {}
        self.pops: dict[object, Statement] = {}
        self.pending: list[Item] = []
        self.link(body, ())
        self.live: set[Item] = set()
        while self.pending:
            item = self.pending.pop()
            if item not in self.live:
                self.live.add(item)
                self.pending.extend(self.needs.get(item, ()))

    def link(self, block: Block, around: tuple[Statement, ...]) -> None:
        needs = self.needs
        for statement in block.statements:
            op, args, results = statement.op, statement.args, statement.results
            if op == "if":
                first, second = statement.blocks
                needs[statement] = around + args
                for result, *options in zip(results, first.yields, second.yields, strict=True):
                    needs[result] = (statement, *options)
            elif op in ("loop", "for"):
                (body,) = statement.blocks
                needs[statement] = around + (args if op == "for" else body.yields)[:1]
                for slot in range(-len(results), 0):
                    sources = statement, args[slot], body.yields[slot]
                    needs[results[slot]] = needs[body.params[slot]] = sources
            elif op == "push" and statement.attribute is not None:
                self.pushes[statement.attribute] = statement
                needs[statement] = around
            elif op == "pop" and statement.attribute is not None:
                self.pops[statement.attribute] = statement
                push = self.pushes[statement.attribute]
                needs[statement] = (*around, push)
                for result, pushed in zip(results, push.args, strict=True):
                    needs[result] = statement, pushed
            else:
                needs[statement] = around + args
                for result in results:
                    needs[result] = (statement,)
                if op in EFFECTS:
                    self.pending.append(statement)
            for inner in statement.blocks:
                self.link(inner, (statement,))

    def block(self, block: Block, params: Iterable[bool], yields: Iterable[bool]) -> Block:
        live = self.live
        return Block(
            tuple(compress(block.params, params)),
            tuple([self.statement(s) for s in block.statements if s in live]),
            tuple(compress(block.yields, yields)),
        )

    def statement(self, statement: Statement) -> Statement:
        op, args, blocks = statement.op, statement.args, statement.blocks
        if not blocks and (op not in ("push", "pop") or statement.attribute is None):
            return statement
        results = self.pops[statement.attribute].results if op == "push" else statement.results
        kept = [result in self.live for result in results]
        if op == "push":
            args = tuple(compress(args, kept))
        elif op == "if":
            blocks = tuple(self.block(block, (), kept) for block in blocks)
        elif blocks:
            (body,) = blocks
            state = body.params[op == "for" :]
            kept = [used or param in self.live for used, param in zip(kept, state, strict=True)]
            params, yields = ([True, *kept], kept) if op == "for" else (kept, [True, *kept])
            args, blocks = tuple(compress(args, params)), (self.block(body, params, yields),)
        results = tuple(compress(statement.results, kept))
        return Statement(op, args, results, statement.attribute, blocks)
