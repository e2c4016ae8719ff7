"""The memory in which a thread keeps values between stages."""

import torch

from lanewise.compiler.cpu.arithmetic import from_stored, to_stored
from lanewise.compiler.cpu.runtime import thread_field
from lanewise.compiler.cpu.text import Function
from lanewise.compiler.cpu.vectors import STORED, Group, Lanes, uniform
from lanewise.compiler.lane.program import Value

# The most lanes that go through the stages together. More would leave the level-2 cache; with
# fewer, a loop would more often run out of lanes to fill its gaps with.
SPAN = 2048
LARGEST_GROUP = 64


class Scratch:
    """A column for each value: a row for each lane, then the rows of one spare group."""

    def __init__(self) -> None:
        self._starts: dict[Value, int] = {}
        self.bytes = 0

    def row(self, function: Function, column: Value, row: str) -> str:
        if column not in self._starts:
            self._starts[column] = self.bytes
            self.bytes += (SPAN + LARGEST_GROUP) * column.dtype.itemsize
        scratch = function.once(f"load ptr, ptr {thread_field(function, 'scratch')}")
        start = function.at(scratch, "i8", self._starts[column])
        return function.at(start, STORED[column.dtype], row)

    def read(self, group: Group, column: Value, row: str | None) -> Lanes:
        """The group that starts at a row. A uniform value has no row."""
        dtype, pointer = column.dtype, self.row(group.function, column, row or "0")
        if row is None:
            raw = uniform(dtype, group.function.let(f"load {STORED[dtype]}, ptr {pointer}"))
        else:
            raw = Lanes(dtype, group.read(pointer, STORED[dtype]))
        return group.map(dtype, lambda form, x: from_stored(form, x, dtype), raw)

    def write(self, group: Group, column: Value, row: str | None, value: Lanes) -> None:
        dtype, pointer = column.dtype, self.row(group.function, column, row or "0")
        value = value if row is None else group.spread(value)
        raw = group.map(dtype, lambda form, x: to_stored(form, x, dtype, dtype), value)
        if row is None:
            group.function.do(f"store {STORED[dtype]} {raw.parts[0]}, ptr {pointer}")
        else:
            group.write(pointer, STORED[dtype], raw.parts)

    def get(self, function: Function, column: Value, row: str) -> str:
        return function.let(f"load {STORED[column.dtype]}, ptr {self.row(function, column, row)}")

    def set(self, function: Function, column: Value, row: str, scalar: str) -> None:
        function.do(f"store {STORED[column.dtype]} {scalar}, ptr {self.row(function, column, row)}")

    def clear(self, function: Function, guard: Value, lanes: str) -> None:
        """Groups that skip the statement that marks a guard leave it false."""
        assert guard.dtype == torch.bool
        rows = function.let(f"add i64 {lanes}, {LARGEST_GROUP}")
        start = self.row(function, guard, "0")
        function.do(f"call void @llvm.memset.p0.i64(ptr {start}, i8 0, i64 {rows}, i1 false)")
