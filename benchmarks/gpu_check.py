"""The GPU tests and then the GPU benchmarks, offline and from the source tree, as one table.

    python benchmarks/gpu_check.py              every part
    python benchmarks/gpu_check.py PART...      some parts; --list names them
    python benchmarks/gpu_check.py --smoke      the benchmarks at a tiny size, on any machine

Each part is a process of its own, stopped after 8 minutes. Its log is kept in --logs, and the table shows every part
that has one there, so parts can be run at different times. The exit status is 1 if a part that was run failed; a
missed speed target shows in the table only.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LIMIT_SECONDS = 470
PASSED = "Ended: passed"


def parts(smoke: bool) -> dict[str, list[str]]:
    """Each part's arguments to Python, in order."""
    transcription, training = "benchmarks/gpu/transcription.py", "benchmarks/gpu/training.py"
    if smoke:
        return {
            "smoke-transcription": [transcription, "smoke", "single", "static", "batch", "beams", "quantized", "ready"],
            "smoke-whisper": [training, "smoke"],
            "smoke-llama": [training, "smoke-llama"],
        }
    pytest = ["-m", "pytest", "-q", "-rs", "-m", "gpu"]
    found = {
        "test-kernels": [*pytest, "tests/kernels/gpu"],
        "test-engine": [*pytest, "tests/engine/runtime/test_cuda.py"],
        "test-training": [*pytest, "tests/training/test_gpu.py", "-k", "not layout"],
        "test-layouts": [*pytest, "tests/training/test_gpu.py", "-k", "layout"],
    }
    for size in ("large-v3-turbo", "large-v3"):
        found[f"{size}-greedy"] = [transcription, size, "single", "batch"]
        found[f"{size}-beams"] = [transcription, size, "beams", "quantized"]
        found[f"{size}-static"] = [transcription, size, "static"]
        found[f"{size}-ready"] = [transcription, size, "ready"]
    for size in ("large-v3", "llama-1b"):
        found[f"train-{size}"] = [training, size]
        found[f"train-{size}-compile"] = [training, size, "--compile"]
    return found


def run(arguments: list[str], log: Path) -> bool:
    """Run one part into its log, and end it with all that it started. Returns whether it passed."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    with open(log, "w") as file:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
        )
        try:
            status = process.wait(LIMIT_SECONDS)
            ending = f"Ended: exit status {status}" if status else PASSED
        except subprocess.TimeoutExpired:
            ending = f"Ended: stopped after {LIMIT_SECONDS} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        file.write(f"\n{ending}\n")
    return ending == PASSED


def rows(name: str, log: Path) -> list[str]:
    """A part's rows of the table."""
    if not log.exists():
        return [f"| {name} | not run | | |"]
    lines = log.read_text(errors="replace").splitlines() or [""]
    found = [line for line in lines if line.startswith("| ") and line.count("|") == 5]
    counts = [line for line in lines if re.match(r"\d+ (passed|failed|skipped|error)", line)]
    if lines[-1] != PASSED:
        found.append(f"| {name} | {'; '.join([*counts, lines[-1]])}; see {log} | | FAILED |")
    elif counts:
        found.append(f"| {name} | {counts[-1]} | all pass | {'met' if 'passed' in counts[-1] else 'not run'} |")
    return found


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
    if not arguments.smoke:
        import torch

        if not torch.cuda.is_available():
            parser.error(f"torch {torch.__version__} sees no GPU; --smoke tries the benchmarks without one")
    arguments.logs.mkdir(parents=True, exist_ok=True)
    logs, passed = {name: arguments.logs / f"{name}.log" for name in known}, True
    for name in arguments.parts or known:
        print(f"Running {name}", file=sys.stderr, flush=True)
        passed &= run(known[name], logs[name])
    texts = [log.read_text(errors="replace") for log in logs.values() if log.exists()]
    print(*[line for text in texts for line in text.splitlines() if "TFLOP/s" in line][:1], "", sep="\n")
    print("| Measure | Result | Target | Verdict |\n| --- | --- | --- | --- |")
    print("\n".join(row for name, log in logs.items() for row in rows(name, log)))
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
