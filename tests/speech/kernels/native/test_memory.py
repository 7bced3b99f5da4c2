import torch

from shardwright.speech.kernels.native.memory import Pool


def test_the_pool_reuses_memory_only_when_every_view_is_gone():
    pool = Pool()
    view = pool.empty((512, 1024))[:1]
    address = view.data_ptr()
    other = pool.empty((512, 1024))
    assert other.data_ptr() != address
    del view
    assert pool.empty((500, 1024), torch.int32).data_ptr() == address
