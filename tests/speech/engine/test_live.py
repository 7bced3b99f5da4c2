import csv
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from shardwright import AudioError, JobError, OptionError, WhisperEngine
from shardwright.speech.audio import load_audio
from shardwright.speech.coverage import bare_words
from shardwright.speech.engine import live
from shardwright.speech.whisper.decoding.search import Search
from tests.ranks import run_ranks
from tests.speech.scoring import count_errors
from tests.speech.sounds import hiss
from tests.speech.whisper.toy import toy_audio, toy_engine

SECOND = 16000
ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def engine():
    return WhisperEngine.from_pretrained("openai/whisper-tiny", device="cpu", quantize="int8")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The machine's own speed plays no part. Each pass takes `cost` seconds."""
    state = SimpleNamespace(cost=0.0, now=0.0)

    def read():
        state.now += state.cost
        return state.now

    monkeypatch.setattr(live, "time", SimpleNamespace(perf_counter=read))
    return state


@pytest.fixture
def passes(monkeypatch):
    noted, run = [], Search.run
    monkeypatch.setattr(Search, "run", lambda search: noted.append(search) or run(search))
    return noted


def joined(spoken, pause):
    samples = np.concatenate([np.pad(clip, (0, int(pause * SECOND))) for clip, _ in spoken])
    return samples, " ".join(text for _, text in spoken)


def follow(engine, samples, piece=SECOND // 4, language="en", **options):
    """Each final word, with the seconds that had been fed when it came."""
    rate, words = options.get("sample_rate", SECOND), []
    with engine.stream(language, **options) as stream:
        for start in range(0, len(samples), piece):
            fed = min(start + piece, len(samples)) / rate
            words += [(word, fed) for word in stream.feed(samples[start : start + piece]).words]
        last = stream.finish()
    assert last.pending == ""
    return words + [(word, len(samples) / rate) for word in last.words]


def errors(text, words):
    return count_errors(text, "".join(word.word for word, _ in words), "en")[0]


def test_words_become_final_soon_after_they_are_said_and_are_those_of_the_whole_file(engine, spoken):
    samples, text = joined(spoken[:6], 0.1)
    words = follow(engine, samples)
    assert errors(text, words) <= count_errors(text, engine.transcribe(samples, "en").text, "en")[0] + 1
    assert np.median([fed - word.end for word, fed in words]) < 1.5
    assert all(word.start <= word.end <= fed + 0.01 for word, fed in words)
    assert all(one.end <= other.start for (one, _), (other, _) in itertools.pairwise(words))


def test_silence_costs_no_pass_and_times_stay_the_streams_own(engine, spoken, passes):
    quiet = hiss(40, 0.001)
    assert follow(engine, quiet) == []
    assert passes == []
    clip, text = spoken[4]
    words = follow(engine, np.concatenate([quiet, clip, quiet]))
    assert errors(text, words) == 0
    assert len(passes) < 10
    assert 39.7 < words[0][0].start < 40.6
    assert words[-1][1] < 40 + len(clip) / SECOND + 2  # A pause makes the last word final.


def test_the_guess_comes_before_the_words_are_final(engine, spoken):
    with engine.stream("en") as stream:
        update = stream.feed(spoken[0][0][: 3 * SECOND // 2])
        assert update.words == ()
        assert "morning train" in update.pending
        assert stream.feed(np.zeros(0, np.float32)) == update
        stream.close()


def test_one_piece_of_several_windows_loses_nothing(engine, spoken):
    samples, text = joined(spoken * 2, 0.3)
    assert len(samples) > 40 * SECOND
    assert errors(text, follow(engine, samples, piece=len(samples))) <= 4


def test_a_slow_machine_takes_larger_steps_and_drops_no_audio(engine, spoken, clock, passes):
    samples, text = joined(spoken[:5], 0.1)
    clock.cost = 2.0
    assert errors(text, follow(engine, samples)) <= 2
    assert len(passes) * clock.cost < len(samples) / SECOND + 6


def test_integers_at_another_rate_in_odd_pieces_have_their_language_detected(engine, spoken):
    clip, text = spoken[0]
    doubled = np.interp(np.arange(2 * len(clip)) / 2, np.arange(len(clip)), clip)
    assert errors(text, follow(engine, (doubled * 32767).astype(np.int16), 777, None, sample_rate=32000)) == 0


@pytest.mark.slow
def test_streams_that_share_an_engine_give_what_each_gives_alone(engine, spoken):
    def texts(clip):
        return [word.word for word, _ in follow(engine, clip[0])]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(texts, spoken[2:5])) == list(map(texts, spoken[2:5]))


def test_a_long_stream_of_nonsense_holds_little_audio_and_text(passes):
    with toy_engine().stream("en", vad_filter=False, temperature=0) as stream:
        for piece in np.split(toy_audio(30), 60):
            stream.feed(piece)
            assert len(stream._listener._audio.samples) < 3 * SECOND
        stream.close()
    assert len(passes) >= 60
    assert all(search.max_tokens > 0 for search in passes)


def test_bad_samples_are_refused_and_the_stream_goes_on_until_it_is_finished(engine, spoken):
    clip, text = spoken[4]
    stream = engine.stream("en")
    with pytest.raises(AudioError, match="NaN"):
        stream.feed(np.full(100, np.nan, np.float32))
    words = [*stream.feed(clip).words, *stream.finish().words]
    assert errors(text, [(word, 0) for word in words]) == 0
    with pytest.raises(JobError, match="finished"):
        stream.feed(clip)


def test_options_for_files_are_refused_by_name(engine):
    with pytest.raises(OptionError, match="'clip_timestamps'"):
        engine.stream(clip_timestamps=[0, 1])


def _toy_words(tp):
    words = follow(toy_engine(tp=tp), toy_audio(4), vad_filter=False, temperature=0)
    return [word.word for word, _ in words]


def test_two_ranks_give_the_words_of_one():
    alone = _toy_words(1)
    assert alone
    assert run_ranks(2, _toy_words, 2) == [alone, alone]


def test_the_pages_example_prints_the_words(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    (example,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/speech/live.md").read_text(encoding="utf-8"), re.DOTALL
    )
    exec(example.replace("whisper-base", "whisper-tiny"), {})
    assert re.search(r"late\n.*again", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["longform", "recordings"])
def test_real_speech_is_within_two_points_of_the_whole_file(real_speech, name):
    engine = WhisperEngine.from_pretrained("openai/whisper-base", device="cpu", quantize="int8")
    ours = whole = total = 0
    with open(real_speech / name / "metadata.csv", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            samples = load_audio(real_speech / name / row["file_name"])
            wrong, count = count_errors(row["text"], engine.transcribe(samples, "en").text, "en")[:2]
            ours += errors(row["text"], follow(engine, samples))
            whole += wrong
            total += count
    assert ours / total <= whole / total + 0.02


@pytest.mark.slow
def test_noises_give_no_words(real_speech):
    engine = WhisperEngine.from_pretrained("openai/whisper-base", device="cpu", quantize="int8")
    written = {}
    for path in real_speech.glob("nonspeech/esc-*-?.*"):
        samples = np.concatenate([hiss(0.5, 5e-4), load_audio(path), hiss(1.5, 5e-4)])
        written[path.name] = "".join(word.word for word, _ in follow(engine, samples))
    assert len(written) >= 20
    assert {name: text for name, text in written.items() if text} == {}


@pytest.mark.slow
def test_the_end_of_a_word_before_a_pause_is_not_given_words_of_its_own(real_speech):
    engine = WhisperEngine.from_pretrained("openai/whisper-base", device="cpu", quantize="int8")
    words = follow(engine, load_audio(real_speech / "longform/1688-142285.flac", duration=24))
    assert "downstairs i could" in " ".join(bare_words("".join(word.word for word, _ in words)))
