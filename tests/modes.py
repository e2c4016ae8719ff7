"""Every way to run a function of one example on a batch."""

import pytest

import lanewise as lw


def on_dims(fn, in_dims=0):
    def run(*args):
        i = lw.dims(1)
        axes = in_dims if isinstance(in_dims, tuple) else [in_dims] * len(args)
        result = lw.structured(fn)(
            *(x if axis is None else x[i] for x, axis in zip(args, axes, strict=True))
        )
        return (
            type(result)(x.order(i) for x in result) if type(result) is tuple else result.order(i)
        )

    return run


def replayed(fn, in_dims=0):
    return lambda *args: lw.trace(lw.vmap(fn, in_dims))(*args)(*args)


MODES = {
    "vmap": lw.vmap,
    "structured": lambda fn, in_dims=0: lw.vmap(lw.structured(fn), in_dims),
    "dims": on_dims,
    "graph": replayed,
    "compiled": lambda fn, in_dims=0: lw.compile(lw.vmap(fn, in_dims), fullgraph=True),
}


def in_modes(*names):
    return pytest.mark.parametrize("mode", [pytest.param(MODES[n], id=n) for n in names or MODES])
