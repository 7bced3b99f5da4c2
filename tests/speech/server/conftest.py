import pytest

from shardwright import WhisperEngine
from tests.speech.server.running import KEY, MODEL, PAGE, running


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """With no key, and the default limits."""
    with running(tmp_path_factory.mktemp("server"), "--batch-size=2") as server:
        yield server


@pytest.fixture(scope="package")
def strict(tmp_path_factory):
    """With a key, one page that may call, and limits that are soon reached."""
    limits = ["--max-upload-mb=2", "--max-audio-seconds=20", "--max-requests=2", "--max-streams=1", "--idle-seconds=4"]
    flags = [*limits, "--session-idle-seconds=2", f"--allow-origin={PAGE}"]
    with running(tmp_path_factory.mktemp("strict"), *flags, key=KEY) as server:
        yield server


@pytest.fixture(scope="package")
def engine():
    """The servers' model, in this process."""
    return WhisperEngine.from_pretrained("tiny", **MODEL)
