import pytest

from tests.tuning.small import write_tone


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    """An audiofolder of low and high tones, with labels."""
    folder = tmp_path_factory.mktemp("tones")
    rows = [(f"{hertz}.wav", hertz) for hertz in (200, 220, 240, 260, 3000, 3100, 3200, 3300)]
    for name, hertz in rows:
        write_tone(folder / name, 0.9, hertz)
    lines = [f"{name},{'low' if hertz < 1000 else 'high'}\n" for name, hertz in rows]
    (folder / "metadata.csv").write_text("".join(["file_name,label\n", *lines]))
    return folder


@pytest.fixture
def flags(small_whisper, example_speech, tmp_path):
    """The settings of a short run. The eight clips make batches of 3, 3 and 2."""
    return {
        "data": example_speech,
        "model": str(small_whisper),
        "output": tmp_path / "run",
        "steps": 5,
        "batch_size": 3,
        "learning_rate": 1e-3,
        "language": "en",
    }
