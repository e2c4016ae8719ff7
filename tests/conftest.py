import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where tests make their tensors")


@pytest.fixture(autouse=True, scope="session")
def _kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LANEWISE_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))
