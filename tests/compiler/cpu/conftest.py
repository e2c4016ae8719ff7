import pytest
import torch

from tests.compiler.cpu.programs import target_named


@pytest.fixture(params=["host", "avx2"])
def target(request):
    return target_named(request.param)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
