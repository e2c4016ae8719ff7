"""How each torch call acts on tensors with dims. Importing a module registers its rules."""

from lanewise.ops import (  # noqa: F401
    creation,
    dim_arguments,
    fallback,
    gathers,
    indexing,
    matmul,
    metadata,
    methods,
    pointwise,
    products,
    python_values,
    random,
    reductions,
    shapes,
)
