"""The GPU tests and then the GPU benchmarks, offline and from the source tree, as one table.

    python benchmarks/gpu_check.py              every part
    python benchmarks/gpu_check.py smoke        the first part alone: do the commands work?
    python benchmarks/gpu_check.py PART...      some parts; --list names them
    python benchmarks/gpu_check.py --smoke      the benchmarks at a tiny size, on any machine

Each part is a process of its own, stopped after 8 minutes, or 3 for the first. Its log is kept in --logs. Parts can be
run at different times: the table takes in every log of the same code, card and libraries. The exit status is 1 if a
part that was run failed or skipped a test. A missed speed target shows in the table only.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
LIMIT_SECONDS, SMOKE_SECONDS = 470, 175
PYTEST = ["-m", "pytest", "-q", "-rs", "-m", "gpu"]
FALLBACKS = re.compile("without CUDA graphs|Triton failed")
ENDED, PASSED = "Ended: ", "passed"


def parts(smoke: bool) -> dict[str, list[str]]:
    """Each part's arguments to Python, in order."""
    transcription, training = "benchmarks/gpu/transcription.py", "benchmarks/gpu/training.py"
    conformer = "benchmarks/gpu/conformer.py"
    methods = {name: f"benchmarks/gpu/{name}.py" for name in ("grpo", "qlora")}
    if smoke:
        measures = ["single", "static", "batch", "static_batch", "beams", "quantized", "ready"]
        return {
            "smoke-transcription": [transcription, "smoke", *measures],
            "smoke-conformer": [conformer, "smoke"],
            "smoke-whisper": [training, "smoke"],
            "smoke-llama": [training, "smoke-llama"],
            **{f"smoke-{name}": [script, "smoke"] for name, script in methods.items()},
        }
    found = {
        "smoke": [*PYTEST, "tests/test_walk_through.py"],
        "test-engine": [*PYTEST, "tests/speech/whisper/model/test_cuda.py"],
        "test-conformer": [*PYTEST, "tests/speech/conformer"],
        "test-training": [*PYTEST, "tests/parallel/step/test_gpu.py", "-k", "not layout"],
        "test-kernels": [*PYTEST, "tests/speech/kernels", "tests/parallel/layers"],
        "test-layouts": [*PYTEST, "tests/parallel/step/test_gpu.py", "-k", "share_one_gpu"],
        "test-nccl": [*PYTEST, "tests/parallel/step/test_gpu.py", "-k", "nccl"],
    }
    for size in ("large-v3-turbo", "large-v3"):
        found[f"{size}-greedy"] = [transcription, size, "single", "batch"]
        found[f"{size}-beams"] = [transcription, size, "beams", "quantized"]
        found[f"{size}-static"] = [transcription, size, "static"]
        found[f"{size}-static-batch"] = [transcription, size, "static_batch"]
        found[f"{size}-ready"] = [transcription, size, "ready"]
    for size in ("parakeet", "granite"):
        found[size] = [conformer, size]
    for size in ("large-v3", "llama-1b"):
        found[f"train-{size}"] = [training, size]
        found[f"train-{size}-compile"] = [training, size, "--compile"]
    return found | {name: [script, "llama-1b"] for name, script in methods.items()}


def stamp(cards: list[str]) -> str:
    """A log's first line. The code's digest stands for the commit: a copied or edited tree has none."""
    files = sorted(path for folder in ("src", "tests", "benchmarks") for path in (ROOT / folder).rglob("*.py"))
    code = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return f"Code {code} on {', '.join(cards) or 'a CPU'}, with {libraries}"


def outcome(report: Path) -> str:
    """Of the tests in a JUnit report."""
    cases = list(ElementTree.parse(report).iter("testcase"))
    kinds = Counter(each.tag for case in cases for each in case if each.tag in ("failure", "error", "skipped"))
    counts = "".join(f", {count} {kind}" for kind, count in kinds.items())
    if cases and not kinds:
        return f"{PASSED}, all {len(cases)} tests"
    return f"{'INCOMPLETE' if set(kinds) <= {'skipped'} else 'FAILED'}, {len(cases)} tests{counts}"


def run(arguments: list[str], log: Path, first_line: str, limit: int) -> bool:
    """Run one part into its log, and end it with all that it started. Returns whether it passed."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    report = log.resolve().with_suffix(".xml")
    report.unlink(missing_ok=True)
    command = [sys.executable, *arguments, *([f"--junitxml={report}"] if "pytest" in arguments else [])]
    with open(log, "w") as file:
        print(first_line, file=file, flush=True)
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True)
        try:
            status = process.wait(limit)
            ending = outcome(report) if report.exists() else PASSED
            if status and ending.startswith(PASSED):
                ending = f"FAILED, exit status {status}"
            if ending.startswith(PASSED) and FALLBACKS.search(log.read_text(errors="replace")):
                ending = "FAILED, it fell back on torch's operators"
        except subprocess.TimeoutExpired:
            ending = f"FAILED, stopped after {limit} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        file.write(f"\n{ENDED}{ending}\n")
    return ending.startswith(PASSED)


def rows(name: str, log: Path, first_line: str) -> list[str]:
    """A part's rows of the table."""
    if not log.exists():
        return [f"| {name} | | | not run |"]
    lines = log.read_text(errors="replace").splitlines() or [""]
    if lines[0] != first_line:
        return [f"| {name} | its log is of other code, cards or libraries | | not run |"]
    found = [line for line in lines if line.startswith("| ") and line.count("|") == 5]
    ending = lines[-1].removeprefix(ENDED) if lines[-1].startswith(ENDED) else "FAILED, cut off"
    verdict, _, detail = ending.partition(", ")
    if verdict != PASSED:
        return [*found, f"| {name} | {detail}; see {log} | | {verdict} |"]
    return found or [f"| {name} | {detail} | | {verdict} |"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--smoke", action="store_true")
    parser.add_argument("--logs", type=Path, default=ROOT / "out" / "gpu-check")
    arguments = parser.parse_args()
    known = parts(arguments.smoke)
    if arguments.list:
        print("\n".join(known))
        return 0
    if unknown := set(arguments.parts) - set(known):
        parser.error(f"there is no part {unknown.pop()!r}; the parts are {', '.join(known)}")

    import torch

    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if not cards and not arguments.smoke:
        parser.error(f"torch {torch.__version__} sees no GPU; --smoke tries the benchmarks without one")
    arguments.logs.mkdir(parents=True, exist_ok=True)
    logs, first_line, passed = {name: arguments.logs / f"{name}.log" for name in known}, stamp(cards), True
    for name in arguments.parts or [name for name in known if name != "test-nccl" or len(cards) > 1]:
        print(f"Running {name}", file=sys.stderr, flush=True)
        passed &= run(known[name], logs[name], first_line, SMOKE_SECONDS if name == "smoke" else LIMIT_SECONDS)
    print(first_line, "", "| Measure | Result | Target | Verdict |", "| --- | --- | --- | --- |", sep="\n")
    print("\n".join(row for name, log in logs.items() for row in rows(name, log, first_line)))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
