import pytest

from tests.torch.simulated_cuda import needs_cuda, simulating


class RealCuda:
    holds = staticmethod(lambda tensor: tensor.is_cuda)

    def read(self, tensor):
        assert tensor.is_cuda
        return tensor.cpu()


@pytest.fixture
def simulated(monkeypatch):
    with simulating(monkeypatch) as cuda:
        yield cuda


@pytest.fixture(params=["simulated", pytest.param("real", marks=needs_cuda)])
def gpu(request):
    return RealCuda() if request.param == "real" else request.getfixturevalue("simulated")
