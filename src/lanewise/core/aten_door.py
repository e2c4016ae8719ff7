"""The way in for ATen calls, which is how ``torch.func`` transforms reach a Tensor they wrapped."""

from typing import Any


def dispatch_aten(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    raise NotImplementedError(f"{func} reached a lanewise.Tensor below the Python API")
