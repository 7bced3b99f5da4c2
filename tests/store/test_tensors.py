from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from shardwright import ModelError
from shardwright.store.tensors import WeightFiles


@pytest.fixture
def saved(tmp_path):
    torch.manual_seed(0)
    types = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int64, torch.bool)
    tensors = {str(dtype): (9 * torch.randn(7, 5, 3)).to(dtype) for dtype in types}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4)}
    save_file(tensors, tmp_path / "a.safetensors", {"format": "pt"})
    return tmp_path / "a.safetensors", tensors


def test_tensors_and_their_blocks_are_those_that_were_saved(saved):
    path, tensors = saved
    files = WeightFiles([path])
    assert sorted(files) == sorted(tensors)
    for name, tensor in tensors.items():
        torch.testing.assert_close(files[name], tensor, rtol=0, atol=0)
        for index in ((slice(2, 6), slice(1, 3)), (slice(3, 3),), (slice(4, None),), (slice(0, 7, 2),), ()):
            assert torch.equal(files.part(name, index[: tensor.dim()]), tensor[index[: tensor.dim()]])


def test_tensors_that_are_held_keep_no_map_of_their_file(saved):
    held = dict(WeightFiles([saved[0]]))
    assert str(saved[0]) not in Path("/proc/self/maps").read_text()
    assert len(held) == 9


def test_a_file_that_is_cut_while_it_is_open_is_refused(saved):
    path, _ = saved
    files = WeightFiles([path])
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ModelError, match="cut short"):
        dict(files)
