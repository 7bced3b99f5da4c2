"""What `make gpu-check` reports."""

import pytest

from benchmarks import gpu_check


@pytest.mark.parametrize(
    ("second", "verdict"), [("pass", "passed"), ("pytest.skip()", "INCOMPLETE"), ("assert False", "FAILED")]
)
def test_a_part_passes_only_if_every_test_did(tmp_path, monkeypatch, second, verdict):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    tests, log = tmp_path / "test_two.py", tmp_path / "part.log"
    tests.write_text(f"import pytest\ndef test_one(): pass\ndef test_two(): {second}\n")
    assert gpu_check.run(["-m", "pytest", str(tests)], log, "here", 240) == (verdict == "passed")
    (row,) = gpu_check.rows("part", log, "here")
    assert "2 tests" in row
    assert row.endswith(f"| {verdict} |")


def test_a_log_of_another_card_or_one_that_was_cut_off_does_not_count(tmp_path):
    log, here, there = tmp_path / "part.log", gpu_check.stamp(["H100"]), gpu_check.stamp(["T4"])
    assert gpu_check.run(["-c", "print('| speed | 9x | 8x | met |')"], log, here, 240)
    assert gpu_check.rows("part", log, here) == ["| speed | 9x | 8x | met |"]
    assert [row.split("|")[-2] for row in gpu_check.rows("part", log, there)] == [" not run "]
    log.write_text(f"{here}\n..")
    assert gpu_check.rows("part", log, here)[0].endswith("| FAILED |")


def test_timings_of_a_fallback_do_not_pass(tmp_path):
    assert not gpu_check.run(["-c", "print('Running without CUDA graphs')"], tmp_path / "part.log", "here", 240)


def test_every_file_with_gpu_tests_is_in_a_part():
    named = [gpu_check.ROOT / word for part in gpu_check.parts(smoke=False).values() for word in part if "/" in word]
    files = [path for path in (gpu_check.ROOT / "tests").rglob("test_*.py") if "mark" + ".gpu" in path.read_text()]
    assert files
    assert [path for path in files if not any(map(path.is_relative_to, named))] == []
