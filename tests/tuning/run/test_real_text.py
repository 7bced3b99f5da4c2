"""Real text trains from the command under a layout, and the held-out scores improve. `pytest -rP` prints them.

The sets are in the folder `text` beside SHARDWRIGHT_SPEECH. docs/reference/performance.md names them.
"""

import csv
import json
import random
import subprocess
import sys

import pytest

from tests.tuning.small import metrics

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def rows_of(path, longest):
    with open(path, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))
    random.Random(0).shuffle(rows)
    return [row for row in rows if len(json.dumps(row)) <= longest]


@pytest.mark.parametrize(
    ("files", "longest", "held_out", "score", "flags"),
    [
        (
            ("banking77-train.csv", "banking77-test.csv"),
            400,
            400,
            "accuracy",
            "--model sentence-transformers/all-MiniLM-L6-v2 --pp 2 --steps 80 --batch-size 32 --learning-rate 4e-4",
        ),
        (
            ("scitldr-dev.jsonl", "scitldr-test.jsonl"),
            1100,
            48,
            "rouge_l",
            "--model google-t5/t5-small --tp 2 --steps 40 --learning-rate 5e-4",
        ),
        (
            ("chat.jsonl", "chat.jsonl"),
            500,
            32,
            "token_accuracy",
            "--model HuggingFaceTB/SmolLM2-135M-Instruct --dp 2 --lora 8 --steps 12",
        ),
    ],
    ids=["banking77", "scitldr", "chat"],
)
def test_the_held_out_loss_and_score_improve(files, longest, held_out, score, flags, real_speech, tmp_path):
    training, testing = (rows_of(real_speech.parent / "text" / name, longest) for name in files)
    testing = testing[:held_out]
    for name, rows in (("train", [row for row in training if row not in testing]), ("test", testing)):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["finetune", "train.jsonl", "--eval-data=test.jsonl", "--output=run", "--device=cpu", "--save-every=0"]
    subprocess.run([sys.executable, "-m", "shardwright", *words, *flags.split()], cwd=tmp_path, check=True)
    first, *_, last = metrics(tmp_path / "run")
    assert last["eval_loss"] < first["initial_eval_loss"]
    assert last[f"eval_{score}"] > first[f"initial_eval_{score}"]
