import shutil

import pytest
import torch

from shardwright.kernels.native import build
from shardwright.kernels.native.memory import Pool
from shardwright.kernels.processor import instruction_set

needs_avx2 = pytest.mark.skipif(instruction_set() is None, reason="the kernels need AVX2")


@needs_avx2
def test_an_earlier_build_needs_no_compiler(monkeypatch):
    path = build.build()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build.build() == path


@needs_avx2
def test_a_damaged_build_is_made_again_and_says_so(monkeypatch, tmp_path, caplog):
    name = build.build("avx2").name
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    build.cache_folder().mkdir()
    (build.cache_folder() / name).write_bytes(b"not a library")
    with caplog.at_level("INFO", "shardwright"):
        assert build.load(build.build("avx2")).panel_width() == 16
    assert "Building the avx2 kernels" in caplog.text
    assert [path.name for path in build.cache_folder().iterdir()] == [name]


@needs_avx2
@pytest.mark.parametrize(("compiler", "reason"), [("no-such-compiler", "no C.. compiler"), ("false", "false failed")])
def test_a_missing_or_failing_compiler_is_named_and_leaves_nothing(monkeypatch, tmp_path, compiler, reason):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(build.Unavailable, match=reason):
        build.build()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_change_of_source_changes_the_key(monkeypatch, tmp_path):
    sources = shutil.copytree(build._SOURCES, tmp_path / "sources")
    monkeypatch.setattr(build, "_SOURCES", sources)
    before = build.source_digest.__wrapped__()
    (sources / "tile.h").write_text("// other")
    assert build.source_digest.__wrapped__() != before


def test_the_pool_reuses_memory_only_when_every_view_is_gone():
    pool = Pool()
    view = pool.empty((512, 1024))[:1]
    address = view.data_ptr()
    other = pool.empty((512, 1024))
    assert other.data_ptr() != address
    del view
    assert pool.empty((500, 1024), torch.int32).data_ptr() == address
