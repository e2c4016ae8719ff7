"""Which nodes no kernel computes, and why."""

from math import prod
from typing import NamedTuple

import torch

from lanewise.compiler.lane.program import LOADED_AS
from lanewise.compiler.plan import elements, moves, pointwise, reductions
from lanewise.compiler.plan.nodes import (
    CONTROL,
    REDUCING,
    REGISTERS,
    dtype_of,
    is_small,
    reduced_size,
)
from lanewise.compiler.plan.prepare import is_left_to_torch
from lanewise.compiler.plan.survey import Survey
from lanewise.graph.build import dims_of, shape_of
from lanewise.graph.ir import Node, is_ragged
from lanewise.graph.pullback import Pullback

# Calls whose names hold one of these have tuned libraries behind them, whatever their size.
_LIBRARIES = """matmul conv attention linear einsum linalg fft pool embedding sort layer_norm
    batch_norm group_norm instance_norm rms_norm lstm gru rnn topk interpolate grid_sample cdist
    cholesky inverse det svd""".split()


class Obstacle(NamedTuple):
    """``kind`` is "library" or "compacted" by design, and "fallback" for want of a kernel."""

    kind: str
    reason: str


def name_of(node: Node) -> str:
    return node.params.get("name", node.op)


def find_obstacles(survey: Survey) -> dict[Node, Obstacle]:
    found: dict[Node, Obstacle] = {}
    for node in survey.nodes:
        if node.op in CONTROL:
            reason = _why_compacted(survey, node, found)
            obstacle = Obstacle("compacted", reason) if reason else None
        elif node.op in ("param", "result"):
            obstacle = None
        else:
            obstacle = _unsupported(node) or _left_to_torch(survey, node)
        if obstacle:
            found[node] = obstacle
    return found


def _has_cuda_back_end() -> bool:
    from lanewise.compiler import cuda

    return cuda.is_available()


def _why_not_on(dtype: torch.dtype, device: torch.device) -> str | None:
    if dtype not in LOADED_AS:
        return f"kernels do not compute with {dtype}"
    if device.type not in ("cpu", "cuda"):
        return f"there are no kernels for {device.type} tensors"
    if device.type == "cuda" and not _has_cuda_back_end():
        return "CUDA kernels need the extra `cuda`: pip install 'lanewise[cuda]'"
    return None


def _unsupported(node: Node) -> Obstacle | None:
    if node.op == "call":
        return None
    for kind in (node.type, *(arg.type for arg in node.args)):
        if kind and (reason := _why_not_on(kind.dtype, kind.device)):
            is_data = node.op in ("bind", "order", "move", "constant", "matmul")
            return Obstacle("library" if is_data else "fallback", reason)
    return None


def _left_to_torch(survey: Survey, node: Node) -> Obstacle | None:
    op, operands = node.op, (node, *node.args)
    spans_batch = not dims_of(node) and any(survey.batch_axes[n] for n in operands)
    if op in REDUCING or op == "softmax":
        at_top = survey.home[node] is survey.region
        if (
            op not in reductions.RULES
            or not reduced_size(node)
            or (at_top and is_left_to_torch(node))
        ):
            return Obstacle("library", "its operand is in memory, so there is nothing to fuse")
    elif op == "matmul":
        if spans_batch or not all(is_small(n) and prod(shape_of(n)) for n in operands):
            return Obstacle("library", "a large matrix product")
        if dtype_of(node) == torch.bool:
            return Obstacle("library", "a product of bool matrices")
    elif op in ("move", "update"):
        origins = survey.origins[node]
        if origins is None or (spans_batch and isinstance(origins, moves.Table)):
            return Obstacle("library", "a large copy")
    elif op == "constant":
        if isinstance(node.params["value"], tuple) and not 0 < prod(shape_of(node)) <= REGISTERS:
            return Obstacle("library", "a large constant")
    elif op in ("take", "put"):
        writes = prod(elements.index_shape(node.args[2:])) if op == "put" else 0
        if writes > REGISTERS or 0 in shape_of(node.args[0]):
            return Obstacle("library", "a scatter" if writes else "an index into an empty tensor")
    elif op not in elements.RULES and op != "fail" and not pointwise.is_pointwise(node):
        name, values = name_of(node), (*operands, *survey.results(node))
        if isinstance(node.params.get("call"), Pullback):
            return Obstacle("library", "a derivative, which has kernels of its own")
        if any(word in name for word in _LIBRARIES) or not any(map(dims_of, values)):
            return Obstacle("library", f"torch runs {name}")
        if op == "call" and not all(map(is_small, values)):
            return Obstacle("library", f"torch runs {name} on large operands")
        return Obstacle("fallback", f"kernels cannot compute {name}")
    return None


def _why_compacted(survey: Survey, node: Node, found: dict[Node, Obstacle]) -> str | None:
    if any(is_ragged(result.type) for result in survey.results(node)):
        return "the size of a result depends on the branch"
    inside = [inner for region in node.regions for inner in region.walk()]
    if blocker := next((inner for inner in inside if inner in found), None):
        reason = found[blocker].reason
        return reason if blocker.regions else f"it holds {name_of(blocker)}: {reason}"
    state = [*node.args, *survey.results(node), *(r for part in node.regions for r in part.results)]
    for value in state:
        if value.type and (why := _why_not_on(value.type.dtype, value.type.device)):
            return why
    if node.op == "while" and not all(map(is_small, state)):
        return f"its state has more than {REGISTERS} elements in a lane"
    lanes = set(survey.long_dims(node))
    if not lanes and any(survey.long_dims(n) or survey.rolled[n] for n in inside):
        return "all lanes take the same path"
    for inner in inside:
        across = inner.params["dims"] if inner.op == "order" else inner.params.get("over", ())
        if not lanes.isdisjoint(across):
            return "it reduces along a dim that its results keep"
    is_spread = node.op == "switch" and any(survey.rolled[n] for n in survey.results(node))
    if is_spread and any(n.op == "while" or survey.loops(n) for n in inside):
        return "each element of a large result would repeat its loops"
    return None
