"""Torch's switches that all lanes share: grad mode, the default dtype and autocast."""

import torch

from lanewise.core.torch_private import any_autocast_is_on

Autocast = tuple[tuple[str, torch.dtype], ...]  # what each device type casts to, if it does
Switches = tuple[bool, torch.dtype, Autocast]

AUTOCAST_DEVICES = ("cpu", "cuda")
LEFT_SWITCHED = (
    "a branch or loop that only some lanes take leaves grad mode, autocast or the default dtype "
    "changed, which all lanes share; change it back there, as a with block does"
)


def autocast_state() -> Autocast:
    if not any_autocast_is_on():
        return ()
    return tuple(
        (device, torch.get_autocast_dtype(device))
        for device in AUTOCAST_DEVICES
        if torch.is_autocast_enabled(device)
    )


def switches() -> Switches:
    return torch.is_grad_enabled(), torch.get_default_dtype(), autocast_state()


def switch_back(earlier: Switches) -> bool:
    """Returns whether any had changed."""
    if switches() == earlier:
        return False
    grad_enabled, dtype, autocast = earlier
    torch.set_grad_enabled(grad_enabled)
    torch.set_default_dtype(dtype)
    for device in AUTOCAST_DEVICES:
        torch.set_autocast_enabled(device, device in dict(autocast))
    for device, target in autocast:
        torch.set_autocast_dtype(device, target)
    return True
