"""``is``, whose operands may be one object in only some lanes."""

from typing import Any

import torch

from lanewise.control.choices import Choice
from lanewise.control.numbers import Number
from lanewise.control.structured.aliases import is_watched
from lanewise.core.agreement import refuse_batching
from lanewise.core.tensor import Tensor

_UNSURE = (
    "'is' compares objects that a branch or loop has made the same in only some lanes; keep a bool "
    "that says which one was taken"
)


def identical(one: Any, other: Any) -> bool | Number:
    if one is other:
        return True
    if is_watched(one) and is_watched(other):
        refuse_batching(_UNSURE)
    for this, that in ((one, other), (other, one)):
        if isinstance(this, Choice):
            return this.answering(lambda option, that=that: identical(option, that))
        if isinstance(this, Number) and not isinstance(that, Choice):
            kind = that.kind if isinstance(that, Number) else type(that)
            return kind is this.kind and this == that
        if isinstance(this, Tensor) and isinstance(that, torch.Tensor):
            if this._cell.may_be(that._cell if isinstance(that, Tensor) else that):
                refuse_batching(_UNSURE)
    return False
