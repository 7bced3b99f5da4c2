"""What is refused before the first step."""

import json
import re

import pytest

from shardwright import DataError, Layout, ModelError, OptionError
from tests.tuning.small import LONGEST, TOKENS, finetune, prepared, write_tone


@pytest.fixture
def mixed(tmp_path, example_speech):
    """Rows 2 and 3 are just within the limits. Each of the others has a problem."""
    write_tone(tmp_path / "full.wav", 5)
    write_tone(tmp_path / "long.wav", 5.01)
    (tmp_path / "noise.wav").write_bytes(b"not a recording")
    (tmp_path / "cut.flac").write_bytes((example_speech / "clip-1.flac").read_bytes()[:20_000])
    rows = [
        f"full.wav,{'x' * (LONGEST - 4)},de",
        "long.wav,a slice,,1,2",
        "gone.wav,x",
        "noise.wav,x",
        "cut.flac,x",
        "long.wav,x",
        f"full.wav,{'x' * (LONGEST - 3)}",
        "full.wav,",
        "full.wav,x,French",
        "full.wav,x,,4,3",
        "full.wav,x,,,,surplus",
    ]
    (tmp_path / "mixed.csv").write_text("\n".join(["file_name,text,language,offset,duration", *rows]))
    return tmp_path / "mixed.csv"


def test_all_bad_rows_are_reported_together_and_nothing_is_written(flags, mixed):
    with pytest.raises(DataError, match=r"^9 rows cannot be used") as refusal:
        prepared(flags | {"data": mixed})
    causes = [
        "gone.wav: No such file",
        "noise.wav is damaged",
        "cut.flac is cut short",
        "long.wav lasts 5.01 s, and the model hears 5 s",
        "takes 97 tokens.* limit is 96",
        "no transcript",
        "no token for 'fr'",
        "ends at 5.00 s",
        "6 cells",
    ]
    for row, (line, cause) in enumerate(zip(str(refusal.value).splitlines()[1:-1], causes, strict=True), 4):
        assert re.match(rf"  {re.escape(str(mixed))}, row {row}: .*{cause}", line)
    assert not flags["output"].exists()


def test_skipped_rows_are_counted_and_stay_out_on_resume(flags, mixed):
    flags |= {"data": mixed, "skip_bad_rows": True, "steps": 1}
    finetune(flags)
    assert json.loads((flags["output"] / "run.json").read_text())["skipped_rows"] == 9
    write_tone(mixed.parent / "gone.wav", 1)
    job = prepared(flags | {"resume": True})
    (data,) = job.training
    assert [clip.row for clip in data.rows] == [2, 3]
    assert [job.task.example(clip, None)[1].written[0] for clip in data.rows] == [TOKENS["de"], TOKENS["en"]]


def test_held_out_rows_are_checked_too(flags, tones, tmp_path):
    (tmp_path / "test.csv").write_text(f"file_name,label\n{tones}/200.wav,Low\n")
    with pytest.raises(DataError, match=r"test\.csv, row 2: its label 'Low'.*'high', 'low'"):
        prepared(flags | {"data": tones, "eval_data": tmp_path / "test.csv"})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"epochs": 2}, OptionError, "--steps and --epochs"),
        ({"resume": True, "overwrite": True}, OptionError, "--resume.*--overwrite"),
        ({"batch_size": 0}, OptionError, "--batch-size must be a whole number of at least 1"),
        ({"learning_rate": float("nan")}, OptionError, "--learning-rate must be from 0 to 1"),
        ({"language": "Englsh"}, OptionError, "Did you mean 'english'"),
        ({"weights": [1, 2]}, OptionError, "2 numbers for 1 data sets"),
        ({"weights": [0]}, OptionError, "--weights must each be"),
        ({"augment": ["echo"]}, OptionError, "--augment must be one of speed"),
        ({"augment": ["noise"]}, OptionError, "needs --noise"),
        ({"noise": "somewhere"}, DataError, "Add --augment noise"),
        ({"keep_best": True}, OptionError, "Add --eval-data"),
        ({"borrow_language": {"de": "en"}}, OptionError, "it has 'de'"),
        ({"borrow_language": {"ga": "de", "gd": "German"}}, OptionError, "to two languages"),
        ({"device": "tpu"}, OptionError, "--device must be cpu"),
        ({"device": "cuda:99"}, OptionError, "cuda:99 is not there"),
        ({"window": 2}, OptionError, "--window is for classifiers"),
        ({"model": "./no/such/folder"}, ModelError, "no/such/folder"),
    ],
)
def test_a_bad_setting_is_named(flags, change, error, message):
    with pytest.raises(error, match=message):
        prepared(flags | change)


def test_a_layout_that_does_not_fit_is_refused_before_ranks_start(flags):
    with pytest.raises(OptionError, match="stages"):
        prepared(flags, Layout(pp=16))


def test_other_output_is_never_overwritten_unasked(flags, small_whisper):
    with pytest.raises(OptionError, match="folder of --model"):
        prepared(flags | {"output": small_whisper, "overwrite": True})
    flags["output"].mkdir()
    (flags["output"] / "notes.txt").write_text("mine")
    for resume in (False, True):
        with pytest.raises(OptionError, match="not empty"):
            prepared(flags | {"resume": resume})
    finetune(flags | {"overwrite": True, "steps": 2})
    with pytest.raises(OptionError, match=r"holds another run.*--resume.*--overwrite"):
        prepared(flags)
    finetune(flags | {"overwrite": True, "steps": 1})
    assert [path.name for path in (flags["output"] / "checkpoints").iterdir()] == ["step-000001"]
    assert len((flags["output"] / "metrics.jsonl").read_text().splitlines()) == 1
    assert (flags["output"] / "notes.txt").read_text() == "mine"


def test_with_no_checkpoint_a_resume_starts_afresh_but_spares_a_finished_model(flags):
    flags |= {"steps": 1, "save_every": 0, "resume": True}
    finetune(flags)
    with pytest.raises(OptionError, match="has finished"):
        prepared(flags)
    (flags["output"] / "model.safetensors").unlink()
    assert finetune(flags | {"batch_size": 1}).step == 1


def test_a_resume_with_other_data_or_another_order_is_refused(flags, tmp_path):
    finetune(flags | {"steps": 1})
    with pytest.raises(OptionError, match="started with --batch-size 3"):
        prepared(flags | {"resume": True, "batch_size": 4})
    (tmp_path / "other.csv").write_text(f"file_name,text\n{flags['data']}/clip-1.flac,x\n")
    with pytest.raises(DataError, match="not those of the run"):
        prepared(flags | {"resume": True, "data": tmp_path / "other.csv"})


def test_a_resume_may_not_turn_from_transcripts_to_labels(flags, tones, tmp_path):
    (tmp_path / "both.csv").write_text(f"file_name,text,label\n{tones}/200.wav,x,low\n{tones}/3000.wav,y,high\n")
    flags |= {"data": tmp_path / "both.csv", "steps": 1}
    with pytest.raises(DataError, match="Choose with --text-column or --label-column"):
        prepared(flags)
    finetune(flags | {"text_column": "text"})
    assert not prepared(flags | {"resume": True}).record.classifier
    finetune(flags | {"overwrite": True, "label_column": "label"})
    with pytest.raises(OptionError, match="must resume without --text-column"):
        prepared(flags | {"resume": True, "text_column": "text"})


def test_a_short_name_is_not_taken_for_a_folder_that_holds_no_model(flags, tones, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").mkdir()
    assert prepared(flags | {"model": "tiny", "data": tones}).settings.model == "openai/whisper-tiny"


def test_what_a_classifier_cannot_do_is_refused_with_the_cause(flags, tones, tmp_path, caplog):
    flags |= {"data": tones, "steps": 1, "window": 1}
    with pytest.raises(OptionError, match=r"--lora.*--freeze-encoder"):
        prepared(flags | {"lora": 2, "freeze_encoder": True})
    finetune(flags)
    assert "--language has no effect" in caplog.text
    (tmp_path / "more.csv").write_text("\n".join(["file_name,label", *(f"{tones}/200.wav,{name}" for name in "abc")]))
    with pytest.raises(ModelError, match=r"classifier of 2 labels.* has 3"):
        prepared(flags | {"data": tmp_path / "more.csv", "model": str(flags["output"]), "output": tmp_path / "next"})
