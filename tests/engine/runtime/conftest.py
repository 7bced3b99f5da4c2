import pytest

from shardwright.kernels.processor import instruction_set
from tests.engine.runtime.models import random_model


@pytest.fixture(scope="session")
def model():
    return random_model()


@pytest.fixture(params=[False, True], ids=["eager", "compiled"])
def compile(request):
    if request.param and instruction_set() is None:
        pytest.skip("the compiled kernels need AVX2")
    return request.param
