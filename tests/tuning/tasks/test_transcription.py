"""What the decoder is taught."""

import collections
import json
import logging
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers

from shardwright import DataError, WhisperEngine
from shardwright.speech.audio import load_audio
from shardwright.tuning.tasks.task import SampleSeed
from tests.tuning.data.files import write_srt
from tests.tuning.small import LONGEST, TOKENS, finetune, metrics, prepared, write_tone

NAMES = {token: f"<{name}>" for name, token in TOKENS.items()}
CUES = [(0.5, 1.5, "a"), (2.0, 3.0, "b"), (4.0, 6.0, "c"), (11.0, 12.0, "d")]


def spelled(task, tokens):
    vocabulary = task.targets.vocabulary
    return "".join(
        f"[{(token - vocabulary.first_timestamp) / 50:g}]"
        if vocabulary.is_timestamp(token)
        else NAMES.get(token) or vocabulary.decode([token]).strip()
        for token in tokens
    )


def showings(job, row, count=150):
    """How often each decoder input comes, with the seconds of sound in its features."""
    task, seen = job.task, collections.Counter()
    for step in range(count):
        batch = task.batch([task.example(job.training[0].rows[row], SampleSeed(0, step, 0))])
        inputs, labels = (batch[name][0].tolist() for name in ("decoder_input_ids", "labels"))
        start = inputs.index(TOKENS["startoftranscript"])
        assert labels == [-100] * start + [*inputs[start + 1 :], TOKENS["endoftext"]]
        frames = (batch["input_features"][0] != batch["input_features"].min()).any(0).nonzero()
        seen[spelled(task, inputs), round(int(frames.max()) / 100, 1)] += 1
    return seen


@pytest.fixture
def subtitled(flags, tmp_path):
    (tmp_path / "talks").mkdir()
    write_tone(tmp_path / "talks" / "talk.wav", 13)
    write_srt(tmp_path / "talks" / "talk.srt", CUES)
    return flags | {"data": tmp_path / "talks"}


def test_a_window_is_shown_in_each_of_whispers_forms(subtitled):
    job = prepared(subtitled)
    start = "<startoftranscript><en><transcribe>"
    assert showings(job, 0).keys() == {
        (f"{start}[0.5]a[1.5][2]b[3][4]", 5.0),  # The window's end cuts the next cue, so the search resumes there.
        (f"{start}<notimestamps>ab", 3.0),
        ("<startoftranscript><nospeech>", 3.0),
    }
    second = showings(job, 1)
    assert second.keys() == {
        (f"{start}[1]c[3]", 3.0),
        (f"<startofprev>[0.5]a[1.5][2]b[3]{start}[1]c[3]", 3.0),
        (f"{start}<notimestamps>c", 3.0),
        (f"<startofprev>ab{start}<notimestamps>c", 3.0),
        ("<startoftranscript><nospeech>", 3.0),
    }
    assert second["<startoftranscript><nospeech>", 3.0] < 15
    assert showings(prepared(subtitled | {"timestamps": False}), 1, 20).keys() == {(f"{start}<notimestamps>c", 3.0)}


def test_a_late_first_cue_is_shown_with_and_without_the_pause_before_it(subtitled):
    write_srt(subtitled["data"] / "talk.srt", [(2.5, 3, "a"), (3.5, 4, "b")])
    found = {(text.partition("<transcribe>")[2], seconds) for text, seconds in showings(prepared(subtitled), 0)}
    assert {form for form in found if "[" in form[0]} == {("[2.5]a[3][3.5]b[4]", 4.0), ("[0.5]a[1][1.5]b[2]", 2.0)}


def test_cue_times_follow_a_change_of_speed(subtitled):
    timed = {key for key in showings(prepared(subtitled | {"augment": ["speed"]}), 1) if key[0].startswith("<startoft")}
    ends = {(text.partition("<transcribe>")[2], seconds) for text, seconds in timed if "[" in text}
    assert ends == {
        ("[1.12]c[3.34]", 3.3),
        ("[1.06]c[3.16]", 3.2),
        ("[1]c[3]", 3.0),
        ("[0.96]c[2.86]", 2.9),
        ("[0.9]c[2.72]", 2.7),
    }


def test_a_plain_clip_is_one_segment_and_typed_marks_are_timestamps(flags, tmp_path):
    write_tone(tmp_path / "a.wav", 2)
    (tmp_path / "two.csv").write_text("file_name,text\na.wav,x\na.wav,<|0.00|> y<|0.60|><|1.00|> z<|2.00|>\n")
    flags |= {"data": tmp_path / "two.csv"}

    def timed(job, row):
        return {text.partition("<transcribe>")[2] for text, _ in showings(job, row, 10) if "[" in text}

    assert [timed(prepared(flags), row) for row in (0, 1)] == [set(), {"[0]y[0.6][1]z[2]"}]
    assert timed(prepared(flags | {"timestamps": True}), 0) == {"[0]x[2]"}
    (tmp_path / "two.csv").write_text("file_name,text\na.wav,<|3.00|> y<|4.00|>\n")
    with pytest.raises(DataError, match=r"row 2: .*ends at 2\.00 s, before the end of the cues"):
        prepared(flags)


def test_a_window_holds_no_more_text_than_the_decoder(subtitled):
    write_srt(subtitled["data"] / "talk.srt", [(start, start + 1, "x" * 40) for start in range(4)])
    assert [len(row.timing.cues) for row in prepared(subtitled).training[0].rows] == [2, 2]


def test_a_long_transcript_that_is_written_rightly_has_no_errors(flags):
    job = prepared(flags)
    rows = [job.training[0].rows[0]._replace(text="ab " * (LONGEST // 3 - 3) + "c")]
    batch = job.task.batch([job.task.example(rows[0], None)])

    class Model:
        def __call__(self, **_):
            return SimpleNamespace(logits=torch.zeros(1, 1, 300))

        def generate(self, max_new_tokens, **_):
            assert 4 + max_new_tokens <= LONGEST
            return batch["labels"][:, : 3 + max_new_tokens]

    assert job.task.evaluate(Model(), batch, rows)[0]["word_errors"] == 0


@pytest.mark.slow
def test_a_borrowed_token_a_rows_task_and_banned_signs_are_all_learned(flags, tmp_path, caplog, small_whisper):
    caplog.set_level(logging.INFO, "shardwright")
    model = tmp_path / "model"
    shutil.copytree(small_whisper, model)
    tokenizer = transformers.WhisperTokenizer.from_pretrained(model)
    generation = json.loads((model / "generation_config.json").read_text())
    banned = {sign: tokenizer.encode(sign, add_special_tokens=False)[0] for sign in "[]@"}
    generation["suppress_tokens"] += banned.values()
    (model / "generation_config.json").write_text(json.dumps(generation))
    for name, hertz in (("low", 200), ("high", 3000)):
        write_tone(tmp_path / f"{name}.wav", 2, hertz)
    rows = [("low", "[Dia]", "ga-IE", "ga"), ("low", "Hi", "ga", "en"), ("high", "Yes", "en", "en")]
    lines = [{"path": f"{n}.wav", "text": t, "source_lang": s, "target_lang": w} for n, t, s, w in rows]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags |= {"model": str(model), "data": tmp_path / "rows.jsonl", "eval_data": tmp_path / "rows.jsonl"}
    flags["allow_eval_overlap"] = True
    with pytest.raises(DataError, match="A new language needs --borrow-language"):
        prepared(flags)
    finetune(flags | {"borrow_language": {"ga": "de"}, "steps": 120, "learning_rate": 1e-2})

    last = metrics(flags["output"])[-1]
    assert (last["eval_raw_wer"], last["eval_language/ga/language_accuracy"]) == (0, 1)
    assert "the starting model may not: [ ]" in caplog.text
    saved = json.loads((flags["output"] / "generation_config.json").read_text())
    assert set(banned.values()) & set(saved["suppress_tokens"]) == {banned["@"]}
    engine = WhisperEngine.from_pretrained(flags["output"], "cpu", "fp32")
    for language in (None, "ga"):
        transcript = engine.transcribe(tmp_path / "low.wav", language, vad_filter=False, no_speech_threshold=None)
        assert (transcript.text.strip(), transcript.language) == ("[Dia]", "ga")
    stock = transformers.WhisperForConditionalGeneration.from_pretrained(flags["output"])
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(flags["output"])
    features = extractor(load_audio(tmp_path / "low.wav"), sampling_rate=16000, return_tensors="pt").input_features
    tokens = stock.generate(features, language="<|ga|>", task="translate", max_new_tokens=9)
    assert tokenizer.decode(tokens[0], skip_special_tokens=True).strip() == "Hi"


def test_rows_in_a_language_whose_token_is_lent_are_refused(flags):
    with pytest.raises(DataError, match="is in 'de', whose token is lent"):
        prepared(flags | {"language": "de", "borrow_language": {"ga": "de"}})
