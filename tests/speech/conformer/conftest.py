import pytest

from tests.speech.conformer.models import KINDS, random_model, save


@pytest.fixture(scope="session", params=KINDS)
def saved(request, tmp_path_factory):
    """A stock model and its folder."""
    model = random_model(request.param)
    return model, save(model, tmp_path_factory.mktemp(request.param))
