import pytest

from shardwright.common.cpu import instruction_set
from shardwright.speech.whisper.model import padding
from tests.speech.whisper.model.models import EIGHTS, random_model


@pytest.fixture(scope="session")
def model():
    return random_model()


@pytest.fixture(params=[False, True], ids=["eager", "compiled"])
def compile(request):
    if request.param and instruction_set() is None:
        pytest.skip("the compiled kernels need AVX2")
    return request.param


@pytest.fixture
def eights(monkeypatch):
    """A model that merges does so in groups of 8. The careful grouping would leave these short windows alone."""
    monkeypatch.setattr(padding, "CAREFUL", EIGHTS)
