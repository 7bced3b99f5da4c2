import importlib.metadata
import subprocess
import sys

import numpy as np
import pytest
import torch

from shardwright.speech.vad.silero import CHUNK, Silero
from tests.speech.sounds import hiss, hush, joined, music


@pytest.fixture(scope="module")
def sound(spoken):
    return joined(hiss(1), spoken[0][0], music(1), hush(0.5))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_probabilities_are_those_of_sileros_own_model(sound):
    path = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
    theirs = torch.jit.load(str(path))
    with torch.no_grad(), torch.jit.optimized_execution(False):
        expected = np.array([theirs(frame, 16000).item() for frame in torch.from_numpy(sound).unfold(0, CHUNK, CHUNK)])
    assert expected.min() < 0.1
    assert expected.max() > 0.9
    np.testing.assert_allclose(Silero().feed(sound), expected, atol=1e-4)


@pytest.mark.parametrize("block", [100, CHUNK, 7001])
def test_the_probabilities_do_not_depend_on_how_the_samples_arrive(sound, block):
    stream = Silero()
    pieces = [stream.feed(sound[start : start + block]) for start in range(0, len(sound), block)]
    np.testing.assert_allclose(np.concatenate(pieces), Silero().feed(sound), atol=1e-4)


def test_the_package_is_never_imported_so_torch_keeps_its_threads():
    script = (
        "import sys, numpy, torch; torch.set_num_threads(3); from shardwright.speech.vad.silero import Silero;"
        "print(len(Silero().feed(numpy.zeros(1024, 'f4'))), torch.get_num_threads(), 'silero_vad' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["2", "3", "False"]
