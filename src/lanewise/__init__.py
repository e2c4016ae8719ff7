"""Write PyTorch code for one example; batch it, differentiate it and compile it."""

import lanewise.control.eager
import lanewise.control.number_arguments
import lanewise.core.custom_functions
import lanewise.ops  # noqa: F401 (these register the interpreter and the rules)
from lanewise.compiler.compiled import compile
from lanewise.compiler.explaining import explain
from lanewise.control.functional import cond, switch, while_loop
from lanewise.control.scan import scan
from lanewise.control.structured import structured
from lanewise.core.dim import Dim
from lanewise.core.dim_list import DimList
from lanewise.core.errors import DimensionBindError, DimensionMismatchError, FallbackWarning
from lanewise.core.naming import dimlists, dims
from lanewise.core.tensor import Tensor
from lanewise.graph.graph import Graph, trace
from lanewise.graph.rewrite import Rule
from lanewise.ops.dim_functions import cat, index, softmax, split, stack
from lanewise.transforms.gradients import grad, grad_and_value, jvp, vjp
from lanewise.transforms.jacobians import hessian, jacfwd, jacrev
from lanewise.transforms.vmap import vmap

__all__ = [
    "Dim",
    "DimList",
    "DimensionBindError",
    "DimensionMismatchError",
    "FallbackWarning",
    "Graph",
    "Rule",
    "Tensor",
    "cat",
    "compile",
    "cond",
    "dimlists",
    "dims",
    "explain",
    "grad",
    "grad_and_value",
    "hessian",
    "index",
    "jacfwd",
    "jacrev",
    "jvp",
    "scan",
    "softmax",
    "split",
    "stack",
    "structured",
    "switch",
    "trace",
    "vjp",
    "vmap",
    "while_loop",
]
