import pytest

from tests.speech.speakers.toy import write_models


@pytest.fixture(scope="session")
def toy_models(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("speakers"))
