import pytest
import torch

from shardwright.common.cpu import instruction_set
from shardwright.errors import OptionError
from shardwright.speech import devices
from shardwright.speech.kernels.eager import EagerKernels
from shardwright.speech.kernels.native import library
from shardwright.speech.kernels.native.backend import NativeKernels
from shardwright.speech.kernels.reference import Kernels
from shardwright.speech.options import RuntimeOptions

pytestmark = pytest.mark.skipif(instruction_set() is None, reason="this processor has no kernels")


@pytest.fixture(autouse=True)
def nothing_said_yet():
    devices._say_why_slower.cache_clear()


def chosen(device, **options):
    options = RuntimeOptions(**{"dtype": "fp32", **options})
    return type(devices.choose_kernels(options, torch.device(device)))


@pytest.mark.parametrize(
    ("device", "options", "expected"),
    [
        ("cpu", {}, NativeKernels),
        ("cpu", {"dtype": "bf16"}, NativeKernels),
        ("cpu", {"compile": True}, NativeKernels),
        ("cpu", {"compile": False}, EagerKernels),
        ("cpu", {"dtype": "fp16"}, EagerKernels),
        ("cuda", {}, Kernels),
    ],
)
def test_native_kernels_are_the_default_wherever_they_can_run(device, options, expected, caplog):
    assert chosen(device, **options) is expected
    assert not caplog.text


def test_asking_for_compiled_fp16_on_a_cpu_is_refused():
    with pytest.raises(OptionError, match="fp16"):
        devices.settle(RuntimeOptions(device="cpu", dtype="fp16", compile=True))


def test_an_installation_without_kernels_runs_on_torch_and_says_why_once(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(library, "_BUILT", tmp_path)
    assert chosen("cpu", compile=False) is EagerKernels
    assert not caplog.text
    assert chosen("cpu") is chosen("cpu") is chosen("cpu", compile=True) is EagerKernels
    assert len(caplog.records) == 1
    assert "slower" in caplog.text
    assert "g++" in caplog.text
