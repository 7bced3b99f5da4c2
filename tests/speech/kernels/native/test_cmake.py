"""What CMakeLists.txt does with each kind of compiler. A one-line source stands in for the kernels."""

import os
import platform
import shutil
import subprocess
import sysconfig

import pytest

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86-64's instruction sets")
NATIVE = "src/shardwright/speech/kernels/native"


@pytest.fixture
def project(tmp_path, request):
    shutil.copy(request.config.rootpath / "CMakeLists.txt", tmp_path)
    (tmp_path / NATIVE).mkdir(parents=True)
    (tmp_path / NATIVE / "kernels.cpp").write_text("int one() { return 1; }")
    return tmp_path


def build(project, *options, compiler="g++"):
    """The names of the libraries that get installed."""
    environment = {**os.environ, "CXX": compiler, "PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    for step in (["-B", "build", *options], ["--build", "build"], ["--install", "build"]):
        subprocess.run(["cmake", *step], cwd=project, env=environment, check=True)
    return sorted(path.name for path in (project / NATIVE).glob("lib/*"))


def compiler_without(project, flag):
    path = project / "old-g++"
    path.write_text(f'#!/bin/sh\ncase " $* " in *" {flag} "*) exit 1;; esac\nexec g++ "$@"\n')
    path.chmod(0o755)
    return str(path)


def test_with_no_compiler_the_build_succeeds_unless_kernels_are_required(project, capfd):
    assert build(project, compiler="no-such-compiler") == []
    with pytest.raises(subprocess.CalledProcessError):
        build(project, "-DREQUIRE_KERNELS=ON", compiler="no-such-compiler")
    assert "Cannot build the kernels" in capfd.readouterr().err


@pytest.mark.parametrize(("flag", "levels"), [("-mavx512bf16", ["avx2", "avx512", "avx512_vnni"]), ("-mavx2", [])])
def test_a_compiler_builds_the_levels_that_it_can(project, flag, levels):
    assert [name.split("-")[0] for name in build(project, compiler=compiler_without(project, flag))] == levels


def test_an_edit_replaces_the_library_and_an_error_stops_the_build(project, capfd):
    before = build(project, "-DLEVELS=avx2")
    (project / NATIVE / "new.h").write_text("// new")
    after = build(project)
    assert len(before) == len(after) == 1
    assert before != after
    (project / NATIVE / "kernels.cpp").write_text("int one() { return undeclared; }")
    with pytest.raises(subprocess.CalledProcessError):
        build(project)
    assert "undeclared" in capfd.readouterr().err
