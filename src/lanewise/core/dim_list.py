"""Lists of dims whose length is found from the tensor they index."""

from collections.abc import Iterator, Sequence
from typing import Any

from lanewise.core.dim import Dim
from lanewise.core.errors import DimensionBindError
from lanewise.core.stand_in import StandIn


class DimList(StandIn):
    """Stands for any number of axes, as ``...`` does, and gives each a dim."""

    __slots__ = ("_dims", "_name")

    def __init__(
        self, len_or_dims: int | Sequence[Any] | None = None, name: str | None = None
    ) -> None:
        self._name = name
        self._dims: tuple[Dim, ...] | None = None
        if isinstance(len_or_dims, int):
            self.bind_len(len_or_dims)
        elif len_or_dims is not None:
            self._dims = tuple(
                item if isinstance(item, Dim) else Dim(self._member_name(position), item)
                for position, item in enumerate(len_or_dims)
            )

    def _member_name(self, position: int) -> str:
        return f"{self._name or 'dim'}{position}"

    @property
    def is_bound(self) -> bool:
        return self._dims is not None

    def bind_len(self, size: int) -> None:
        """Fixes how many dims there are."""
        if size < 0:
            raise ValueError(f"{self} cannot have the negative length {size}")
        if self._dims is None:
            self._dims = tuple(Dim(self._member_name(position)) for position in range(size))
        elif len(self._dims) != size:
            raise DimensionBindError(
                f"{self} has {len(self._dims)} dims and cannot also have {size}; use another list"
            )

    def bind(self, sizes: Sequence[int]) -> None:
        """Fixes how many dims there are, and their sizes."""
        if not isinstance(sizes, Sequence):
            raise ValueError(f"bind needs a sequence of sizes, not {sizes!r}")
        self.bind_len(len(sizes))
        for dim, size in zip(self, sizes, strict=True):
            dim.size = size

    def _members(self) -> tuple[Dim, ...]:
        if self._dims is None:
            raise DimensionBindError(
                f"{self} has no length yet; index a tensor with it or call bind_len"
            )
        return self._dims

    def __len__(self) -> int:
        return len(self._members())

    def size(self) -> int:
        return len(self)

    def __iter__(self) -> Iterator[Dim]:
        return iter(self._members())

    def __getitem__(self, position: int | slice) -> Any:
        members = self._members()
        if isinstance(position, int) and not 0 <= position < len(members):
            raise IndexError(f"index {position} is out of range for {self}")
        return members[position]

    def __repr__(self) -> str:
        if self._dims is not None:
            return f"({', '.join(map(repr, self._dims))})"
        return f"*{self._name}" if self._name else "<unbound_dimlist>"
