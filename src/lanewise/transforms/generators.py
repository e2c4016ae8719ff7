"""Takes random generators back to where they were when a vmap began."""

from __future__ import annotations

import random
import sys

import torch

from lanewise.core.torch_private import no_torch_function


def _torch_states() -> list[torch.Tensor]:
    with no_torch_function():
        on_devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return [torch.get_rng_state(), *on_devices]


class Generators:
    """Torch's are left to run on where lanes draw differently: those draws are replayed instead."""

    def __init__(self, randomness: str) -> None:
        self._python = random.getstate()
        self._numpy_module = sys.modules.get("numpy.random")
        self._numpy = self._numpy_module and self._numpy_module.get_state(legacy=False)
        self._torch = [] if randomness == "different" else _torch_states()

    def rewind(self) -> None:
        random.setstate(self._python)
        if self._numpy_module is not None:
            self._numpy_module.set_state(self._numpy)
        if self._torch:
            with no_torch_function():
                torch.set_rng_state(self._torch[0])
                torch.cuda.set_rng_state_all(self._torch[1:])

    def torch_has_drawn(self) -> bool:
        with no_torch_function():
            return not all(map(torch.equal, self._torch, _torch_states()))
