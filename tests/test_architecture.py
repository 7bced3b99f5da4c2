import ast
import functools
import graphlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shardwright

SOURCE = Path(shardwright.__file__).parent
# Within each of these folders, a name imports only from those before it. Names joined by "|" never import each other.
ORDER = {
    "": "errors common store speech|parallel faster_whisper|tuning cli",
    "speech": "text notice audio options kernels devices vad transcript speakers coverage word_edges script model "
    "whisper|recognizer conformer|stock engine server",
    "speech.whisper": "model decoding longform family hf_adapter",
    "parallel": "trees layout policy comm families layers rewrite pipeline optim checkpoint miniature derive step "
    "verify api autolayout hf_trainer",
    "tuning": "data settings tasks run evaluate",
}


@functools.cache
def imports():
    """Each module's name within the package, and those of the package's modules that it imports."""
    files = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    files = {name.removesuffix(".__init__"): path for name, path in files.items() if not name.startswith("__")}
    graph = {}
    for name, path in files.items():
        graph[name] = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("shardwright."):
                module = node.module.removeprefix("shardwright.")
                inner = [f"{module}.{alias.name}" for alias in node.names]
                graph[name] |= {each if each in files else module for each in inner}
    return graph


def imports_within(folder):
    """What each file or folder directly in `folder` imports of the others."""
    prefix = f"{folder}." if folder else ""
    graph = {}
    for name, used in imports().items():
        if name.startswith(prefix):
            child = name.removeprefix(prefix).partition(".")[0]
            others = {other.removeprefix(prefix).partition(".")[0] for other in used if other.startswith(prefix)}
            graph.setdefault(child, set()).update(others - {child})
    return graph


@pytest.mark.parametrize("folder", ORDER)
def test_imports_run_one_way(folder):
    row = {name: index for index, names in enumerate(ORDER[folder].split()) for name in names.split("|")}
    graph = imports_within(folder)
    assert set(graph) == set(row)
    assert [(name, other) for name, used in graph.items() for other in used if row[other] >= row[name]] == []


def test_no_files_or_folders_import_each_other_in_a_circle():
    for folder in {name.rpartition(".")[0] for name in imports()}:
        graphlib.TopologicalSorter(imports_within(folder)).prepare()


def test_the_drop_in_needs_no_training_code():
    assert "parallel" not in imports_within("")["faster_whisper"]


def test_only_its_own_subclass_brings_a_family_into_the_engine_or_the_server():
    general = {name: used for name, used in imports().items() if name.startswith(("speech.engine", "speech.server"))}
    knowing = [name for name, used in general.items() if any("whisper" in other for other in used)]
    assert knowing == ["speech.engine.whisper"]


def test_transcribing_needs_none_of_the_scoring_code():
    """The normaliser imports transformers, which takes seconds."""
    assert [name for name, used in imports().items() if "speech.text.normalize" in used] == ["speech.text.error_rates"]


def test_no_pass_names_a_family():
    for room in ("rewrite", "layers", "pipeline", "step", "verify", "api", "comm", "derive", "miniature"):
        for path in (SOURCE / "parallel" / room).glob("*.py"):
            code = ast.unparse(ast.parse(path.read_bytes())).replace("openai/whisper-tiny", "")
            code = re.sub(r"BertForTokenClassification", "", code)  # Both are examples in error messages.
            assert not re.search(r"whisper|bert|gpt-?2|llama|\bt5", code, re.IGNORECASE), path


def test_every_public_name_and_method_has_a_docstring():
    for name in shardwright.__all__:
        value = getattr(shardwright, name)
        assert value.__doc__, name
        assert not value.__doc__.startswith(f"{name}("), name
        for member, function in inspect.getmembers(value, inspect.isroutine) if isinstance(value, type) else ():
            assert member.startswith("_") or function.__doc__, f"{name}.{member}"


def test_import_and_help_load_neither_torch_nor_transformers():
    code = """
import sys
from typer.testing import CliRunner
from shardwright.cli.main import app
for command in [[], *([c.callback.__name__] for c in app.registered_commands)]:
    assert CliRunner().invoke(app, [*command, "--help"]).exit_code == 0
assert not {"torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
