"""What a resume takes from its run, what it checks, and what it says."""

import hashlib
import json
import logging
import shutil

import pytest

from shardwright import DataError, Layout, OptionError, Options, StorageError, WhisperEngine
from shardwright.tuning.run.recipe import resolve
from tests.test_stored import STORED
from tests.tuning.run.test_resume import _stopped_after, same_result
from tests.tuning.small import finetune, metrics, prepared, write_tone


@pytest.fixture(autouse=True)
def _hear_all(caplog):
    caplog.set_level(logging.INFO, "shardwright")


def bare(flags, **told):
    return {"output": flags["output"], "resume": True, **told}


def edit_record(output, change):
    record = json.loads((output / "run.json").read_text())
    change(record)
    (output / "run.json").write_text(json.dumps(record))


def test_a_resume_needs_only_the_folder(flags, tmp_path, caplog):
    flags |= {"dropout": 0.1, "decay": "cosine", "augment": ["speed"], "eval_data": flags["data"], "timestamps": True}
    flags["allow_eval_overlap"] = True
    options = Options(precision="bf16")
    finetune(flags | {"output": tmp_path / "unbroken"}, options=options)
    _stopped_after(2, flags, options=options)
    assert "(resumed after step 2)" in finetune(bare(flags)).summary[-1]
    assert same_result(flags["output"], tmp_path / "unbroken")
    assert "This resume changes" not in caplog.text


def test_each_change_is_named_and_then_holds(flags, caplog):
    finetune(flags | {"steps": 1})
    finetune(bare(flags, epochs=1, dropout=0.2), options=Options(fuse=False))
    assert (
        "This resume changes --steps from 1 to its default; --epochs from its default to 1; "
        "--dropout from its default to 0.2; --fuse from on to off."
    ) in caplog.text
    recipe = resolve(bare(flags), {}, {})
    assert (recipe.settings.dropout, recipe.settings.learning_rate, recipe.options.fuse) == (0.2, 1e-3, False)


@pytest.mark.parametrize(
    ("told", "expected"),
    [
        ({}, Layout(pp=2, schedule="zbv")),
        ({"microbatches": 8}, Layout(pp=2, schedule="zbv", microbatches=8)),
        ({"pp": 2}, Layout(pp=2, schedule="zbv")),
        ({"tp": 2}, Layout(tp=2)),
        ({"pp": 1}, Layout()),
    ],
)
def test_the_layout_holds_unless_the_ranks_change(flags, told, expected):
    finetune(flags | {"steps": 1})
    edit_record(flags["output"], lambda record: record["layout"].update(pp=2, schedule="zbv"))
    assert resolve(bare(flags), told, {}).layout == expected


def test_without_a_run_the_data_and_the_model_are_needed(flags):
    with pytest.raises(OptionError, match="needs DATA"):
        prepared(bare(flags))
    with pytest.raises(OptionError, match="needs --model"):
        prepared(bare(flags, data=flags["data"]))


@pytest.mark.parametrize(("seconds", "hertz"), [(0.9, 300), (6, 200)], ids=["other sound", "too long"])
def test_a_changed_recording_is_named(flags, tones, tmp_path, seconds, hertz):
    data = shutil.copytree(tones, tmp_path / "tones")
    finetune(flags | {"data": data, "steps": 1})
    moved = shutil.copytree(data, tmp_path / "moved")
    assert prepared(bare(flags, data=moved))
    write_tone(data / "220.wav", seconds, hertz)
    with pytest.raises(DataError, match=r"1 of the recordings have changed.*\n.*row 3: .*220\.wav"):
        prepared(bare(flags))


@pytest.mark.parametrize("key", ["version", "data", "bad_rows", "settings", "audio", "uncued", "settings.seed"])
def test_a_missing_key_is_named(flags, key):
    finetune(flags | {"steps": 1})
    outer, _, inner = key.rpartition(".")
    edit_record(flags["output"], lambda record: (record[outer] if outer else record).pop(inner))
    with pytest.raises(StorageError, match=rf"run\.json is damaged: it lacks {inner}"):
        prepared(bare(flags))


def test_the_last_line_says_what_happened(flags):
    assert finetune(flags | {"steps": 2}).summary[-1].startswith("Trained for 2 steps on 8 clips.")
    assert finetune(bare(flags)).summary[-1].startswith("The run had already ended, after step 2")
    assert _stopped_after(4, bare(flags, steps=9)).summary == [
        f"The model in {flags['output']} is still that of step 2.",
        "Stopped and saved after step 4 of 9. Add --resume to go on.",
    ]
    assert _stopped_after(2, flags | {"overwrite": True}).summary[0].endswith("is still an earlier one.")


def stored_run(version, flags):
    """A run on the example clips that stopped after step 2 of 5. Returns the metrics of its unbroken twin."""
    shutil.copytree(STORED / version / "run", flags["output"])
    edit_record(flags["output"], lambda record: record["settings"].update(model=flags["model"]))
    return metrics(STORED / version / "run-unbroken")


@pytest.mark.quick
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_released_run_goes_on_as_it_began(flags, version, caplog):
    unbroken = stored_run(version, flags)
    checkpoint = WhisperEngine.from_pretrained(flags["output"] / "checkpoints" / "step-000002", "cpu", "fp32")
    assert checkpoint.transcribe(flags["data"] / "clip-1.flac", temperature=0, max_new_tokens=2).language == "de"
    finetune(bare(flags, data=flags["data"]))
    for resumed, expected in zip(metrics(flags["output"]), unbroken, strict=True):
        assert resumed == pytest.approx(expected, rel=1e-4)
    assert ("did not record --dropout" in caplog.text, "misread" in caplog.text) == (version == "v1", False)
    assert json.loads((flags["output"] / "run.json").read_text())["version"] == 3


def test_a_run_that_misread_its_rows_resumes_on_the_corrected_ones(flags, tmp_path, caplog):
    stored_run("v1", flags)
    clip = flags["data"] / "clip-1.flac"
    (tmp_path / "parts.csv").write_text(f"file_name,start_time,end_time,text\n{clip},0,1,The\n{clip},1,3,rest\n")
    (flags["output"] / "metrics.jsonl").write_text('{"step": 1, "epoch": 1.0, "learning_rate": 0.1}\n')
    with pytest.raises(DataError, match="not those of the run"):
        prepared(bare(flags, data=tmp_path / "parts.csv"))
    as_misread = "".join(ascii(("clip-1.flac", text, None, None, 0.0, None)) for text in ("The", "rest"))
    edit_record(flags["output"], lambda record: record.update(data=hashlib.sha256(as_misread.encode()).hexdigest()))
    job = prepared(bare(flags, data=tmp_path / "parts.csv"))
    assert [(row.offset, row.duration) for row in job.training[0].rows] == [(0, 1), (1, 2)]
    assert "misread some rows" in caplog.text
