"""The frame of a pass that copies a program and changes some statements on the way."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from lanewise.compiler.lane.builder import Builder, Scalar
from lanewise.compiler.lane.program import Block, Program, Statement, Value


class Rewriter:
    """Copies statements with fresh values. A pass overrides ``statement``."""

    def __init__(self, builder: Builder | None = None) -> None:
        self.builder = builder or Builder()
        self.copies: dict[Value, Scalar] = {}

    def rewrite(self, program: Program) -> Program:
        self.inline(program.body)
        return replace(program, body=self.builder.finish())

    def copies_of(self, values: Iterable[Value]) -> list[Scalar]:
        return [self.copies[value] for value in values]

    def inline(self, block: Block, args: Sequence[Scalar] = ()) -> list[Scalar]:
        """Write a block's statements into the open block, and give what it yields."""
        self.copies.update(zip(block.params, args, strict=True))
        for statement in block.statements:
            results = self.statement(statement, self.copies_of(statement.args))
            self.copies.update(zip(statement.results, results, strict=True))
        return self.copies_of(block.yields)

    def block(self, block: Block) -> Block:
        dtypes = [param.dtype for param in block.params]
        return self.builder.block(dtypes, lambda *params: self.inline(block, params))

    def statement(self, statement: Statement, args: list[Scalar]) -> Sequence[Scalar]:
        """Write what stands for a statement, given the copies of its operands."""
        dtypes = [result.dtype for result in statement.results]
        blocks = [self.block(block) for block in statement.blocks]
        return self.builder.emit(statement.op, args, dtypes, statement.attribute, blocks)
