"""A tensor whose size depends on which way a branch went, where all lanes go the same way.

Each call on it is tried with every shape that it may have, and recorded for torch to run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, NoReturn

import torch

from lanewise.core import stand_in
from lanewise.core.errors import Untraceable
from lanewise.core.registry import Op
from lanewise.core.stand_in import StandIn, python_operator
from lanewise.core.torch_private import no_torch_function
from lanewise.core.trees import arguments_in, map_arguments
from lanewise.graph.build import dims_in, merged_shape, param, type_of
from lanewise.graph.ir import Type
from lanewise.graph.tracing.probing import Outcome, probe
from lanewise.graph.tracing.site import Site
from lanewise.graph.tracing.store import Store

MAX_SHAPES = 64
# Which branch each of some switches took, as pairs of the two.
Path = frozenset[tuple[Any, int]]


class Ragged(StandIn):
    """``tensor`` is traced, with the largest sizes. ``shapes`` has the true ones for each path."""

    __slots__ = ("shapes", "store", "tensor")

    def __init__(self, store: Store, tensor: Any, shapes: dict[Path, tuple[int, ...]]) -> None:
        self.store, self.tensor, self.shapes = store, tensor, shapes

    def _refuse(self, *_: Any) -> NoReturn:
        shapes = " or ".join(map(str, dict.fromkeys(self.shapes.values())))
        raise Untraceable(
            f"a tensor has shape {shapes} after a branch, so a graph can only pass it to torch "
            "calls and return it; do this step inside the branches"
        )

    def as_tensor(self, device: torch.device | None = None) -> NoReturn:
        self._refuse()

    __len__ = __iter__ = __bool__ = __setitem__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name in ("ndim", "dim", "dtype", "device", "requires_grad"):
            return getattr(self.tensor, name)
        member = getattr(torch.Tensor, name)
        if not callable(member):
            return _record(None, member.__get__, (self,), {})
        return lambda *args, **kwargs: _record(None, member, (self, *args), kwargs)


def _record(_: Op | None, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    ragged: Any = [x for x in arguments_in((args, kwargs)) if isinstance(x, StandIn)]
    lead = next(x for x in ragged if isinstance(x, Ragged))
    if not all(isinstance(x, Ragged) for x in ragged):
        lead._refuse()
    store = lead.store
    store.mark_line()
    args, kwargs = map_arguments(lambda x: x.tensor if type(x) is Ragged else x, (args, kwargs))
    site = Site(store, "call", func, args, kwargs)
    with no_torch_function():
        before = torch.get_rng_state()
    outcomes = _outcomes(site, ragged)
    first = next(iter(outcomes.values()))
    with no_torch_function():
        has_drawn = not torch.get_rng_state().equal(before)
        torch.set_rng_state(before)
        if has_drawn or any(x.has_written or len(x.results) != 1 for x in outcomes.values()):
            lead._refuse()
        shapes = {path: tuple(x.results[0].shape) for path, x in outcomes.items()}
        like = first.results[0]
        if first.returned is not like or len(set(map(len, shapes.values()))) > 1:
            lead._refuse()
    nodes = [site.node(tensor) for tensor in site.tensors]
    kind = Type(dims_in(nodes), merged_shape(list(shapes.values())), *site.form_of(like))
    result = site.fresh(store.builder.call(site.call, nodes, kind))
    for outcome in outcomes.values():
        if (base := outcome.base_of(outcome.results[0])) is not None:
            store.entangle(result._cell, site.tensors[base]._cell)
    return Ragged(store, result, shapes) if len(set(shapes.values())) > 1 else result


def _outcomes(site: Site, ragged: Sequence[Ragged]) -> dict[Path, Outcome]:
    outcomes: dict[Path, Outcome] = {}
    for paths in product(*(x.shapes for x in ragged)):
        path = frozenset().union(*paths)
        if len(dict(path)) < len(path):  # one switch cannot take two branches
            continue
        if len(outcomes) == MAX_SHAPES:
            ragged[0]._refuse()
        shapes = {id(x.tensor): x.shapes[own] for x, own in zip(ragged, paths, strict=True)}
        symbols = [
            site.store.symbol(param(replace(type_of(symbol.node), shape=shapes[id(tensor)])))
            if id(tensor) in shapes
            else symbol
            for tensor, symbol in zip(site.tensors, site.symbols, strict=True)
        ]
        outcomes[path] = probe(site.call, symbols)
    return outcomes


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    apply = python_operator(name)
    return lambda *xs: _record(None, apply, xs[::-1] if reflected else xs, {})


stand_in.lowerings.append((Ragged, _record))
for _name in (*stand_in.COMPARISONS, *stand_in.UNARY, "getitem"):
    setattr(Ragged, f"__{_name}__", _operator(_name))
for _name in (*stand_in.ARITHMETIC, *stand_in.BITWISE, "matmul"):
    setattr(Ragged, f"__{_name}__", _operator(_name))
    setattr(Ragged, f"__r{_name}__", _operator(_name, reflected=True))
    setattr(Ragged, f"__i{_name}__", Ragged._refuse)
