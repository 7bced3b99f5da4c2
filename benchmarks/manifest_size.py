"""The time and memory of reading a manifest, at two sizes ten times apart. Both should grow tenfold.

python benchmarks/manifest_size.py
"""

from __future__ import annotations

import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from shardwright.tuning.data.clips import read_manifest

TEXT = "It rained all night, and the garden looks much better for it, said speaker"
LINES = {
    "csv": lambda row: f'audio/{row:07d}.wav,"{TEXT} {row}",en',
    "jsonl": lambda row: json.dumps({"audio_filepath": f"audio/{row:07d}.wav", "text": f"{TEXT} {row}", "offset": 1.5}),
}


def measure(path: Path, rows: int) -> tuple[float, float]:
    """Seconds, and the growth of this process's peak memory in MB."""
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    assert len(read_manifest(path).clips) == rows
    return time.perf_counter() - started, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e3


def main() -> None:
    print("| Format | Rows | File, MB | Seconds | Memory, MB |\n| --- | --- | --- | --- | --- |")
    for kind, line in LINES.items():
        for rows in (100_000, 1_000_000):
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as fresh:
                path = Path(folder, f"metadata.{kind}")
                with open(path, "w") as file:
                    file.write("file_name,text,language\n" if kind == "csv" else "")
                    file.writelines(f"{line(row)}\n" for row in range(rows))
                seconds, megabytes = fresh.submit(measure, path, rows).result()
                print(f"| {kind} | {rows:,} | {path.stat().st_size / 1e6:.0f} | {seconds:.1f} | {megabytes:.0f} |")


if __name__ == "__main__":
    main()
