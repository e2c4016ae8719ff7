"""Questions about a tensor that its values do not affect."""

from typing import Any

import torch

from lanewise.core.agreement import refuse_batching
from lanewise.core.batched import Batched
from lanewise.core.loop_strides import displaced_strides
from lanewise.core.reading import repack, value_of
from lanewise.core.registry import lowering, rule, shortcut
from lanewise.core.scope import current_scope
from lanewise.core.tensor import Tensor
from lanewise.core.torch_private import no_torch_function

# The wrapper has one lane's shape, dtype and device, so torch answers these itself.
_OF_WRAPPER = """size shape dim ndim ndimension numel nelement __len__ dtype device layout nbytes
    itemsize element_size is_floating_point is_complex is_signed get_device result_type is_same_size
    is_cpu is_cuda is_meta is_mps is_xpu is_xla is_ipu is_mtia is_maia is_vulkan is_mkldnn
    is_sparse is_sparse_csr is_quantized is_nested names has_names __dir__ dense_dim sparse_dim
    _is_view""".split()


@lowering(*_OF_WRAPPER)
def _of_wrapper(func: Any, *args: Any, **kwargs: Any) -> Any:
    with no_torch_function():
        return func(*args, **kwargs)


@shortcut(*_OF_WRAPPER)
def _of_tensor_alone(_: Any, func: Any, args: tuple) -> Any:
    return _of_wrapper(func, *args) if len(args) == 1 and torch.is_tensor(args[0]) else None


def lane_like(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor without data that is laid out as one lane. Call with torch functions disabled."""
    if not isinstance(tensor, Tensor):
        return tensor
    value = tensor._value if current_scope().interpreter.recording else value_of(tensor)
    strides = displaced_strides(tensor, current_scope().lanes) or value.strides
    return torch.empty_strided(value.shape, strides, dtype=value.dtype, device="meta")


@lowering("stride", "is_contiguous", "dim_order")
def _of_layout(func: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    repack(tensor)
    with no_torch_function():
        return func(lane_like(tensor), *args, **kwargs)


@rule("is_conj", "is_neg", "is_inference", "is_pinned", "is_shared", "storage_offset", "_version")
def _of_data(func: Any, value: Batched, *args: Any, **kwargs: Any) -> Any:
    return func(value.data, *args, **kwargs)


@rule(
    *"data_ptr untyped_storage storage _typed_storage __dlpack__ set_ is_set_to".split(),
    *"as_strided as_strided_ as_strided_scatter as_strided_copy".split(),
)
def _of_memory(func: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    refuse_batching(f"{func.__name__} needs one lane's memory; use torch ops on the tensor instead")
