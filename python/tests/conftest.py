import pytest

# torch may need a newer C++ library than the system's, which MLX would load first.
import torch
from common import needs_cuda


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield
