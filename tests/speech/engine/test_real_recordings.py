"""whisper-base, as the command runs it on a CPU, on calls, meetings, music and awkward files."""

import itertools
import re

import av
import numpy as np
import pytest

from shardwright import AudioError, WhisperEngine
from shardwright.speech.audio import load_audio
from shardwright.speech.vad.regions import find_stretches
from tests.speech.scoring import count_errors
from tests.speech.sounds import SECOND, hush, joined
from tests.speech.whisper.test_acceptance import rows

pytestmark = pytest.mark.slow

KENNEDY = "And so my fellow Americans ask not what your country can do for you ask what you can do for your country"


@pytest.fixture(scope="module")
def base():
    return WhisperEngine.from_pretrained("base", device="cpu", quantize="int8")


@pytest.fixture
def awkward(base, real_speech):
    return lambda name, **options: base.transcribe(real_speech / "awkward" / name, **options)


@pytest.fixture(scope="module")
def said(real_speech):
    """A clip of each language, with no silence around it."""

    def trimmed(path):
        samples = load_audio(real_speech / path)
        found = find_stretches(samples)
        return samples[found[0].start : found[-1].end]

    paths = {code: f"fleurs/fleurs-{code}-002.ogg" for code in ("de", "es", "fr")}
    return {
        code: trimmed(path) for code, path in (paths | {"en": rows(real_speech / "librispeech")[3]["path"]}).items()
    }


def errors(reference, transcript):
    return count_errors(reference, transcript.text, "en")[0]


@pytest.mark.parametrize("vad_filter", [None, True])
def test_at_most_2_of_the_24_files_with_no_speech_get_text(base, real_speech, vad_filter):
    paths = sorted((real_speech / "nonspeech").glob("*.ogg"))
    invented = [each.text for each in base.transcribe_many(paths, vad_filter=vad_filter) if each.text]
    assert len(paths) == 24, invented
    assert len(invented) <= 2, invented


def test_none_of_the_300_spoken_digits_is_lost(base, real_speech):
    texts = [each.text for each in base.transcribe_many(sorted((real_speech / "fsdd").glob("*.wav")), language="en")]
    assert len(texts) == 300
    assert all(texts)


def test_no_utterance_is_lost_at_50_db_down(base, real_speech):
    quiet = [load_audio(row["path"]) * 10 ** (-50 / 20) for row in rows(real_speech / "librispeech")]
    assert all(each.text for each in base.transcribe_many(quiet, language="en"))


def test_a_voice_30_db_under_its_neighbours_costs_few_errors(base, real_speech):
    clips = [row for row in rows(real_speech / "librispeech") if 3 < len(load_audio(row["path"])) / SECOND < 8][:3]
    first, second, third = (load_audio(row["path"]) for row in clips)
    reference = " ".join(row["text"] for row in clips)
    level, uneven = (
        errors(reference, base.transcribe(joined(first, second * gain, third), "en")) for gain in (1, 0.03)
    )
    assert uneven - level < len(clips[1]["text"].split()) / 3


def test_the_songs_lyrics_are_kept(base, real_speech):
    careful, unfiltered = (base.transcribe(real_speech / "song.ogg", vad_filter=each) for each in (None, False))
    assert len(careful.text.split()) > 0.85 * len(unfiltered.text.split()) > 100


def test_the_detector_adds_no_word_errors_on_real_recordings(base, real_speech):
    careful, unfiltered = (
        sum(
            errors(row["text"], base.transcribe(row["path"], "en", vad_filter=each))
            for row in rows(real_speech / "recordings")
        )
        for each in (None, False)
    )
    assert careful <= unfiltered


@pytest.mark.parametrize("name", ["ami-meeting.flac", "sonnet-1.mp3", "spontaneous-two-rooms.flac"])
def test_the_first_cue_is_within_a_second_of_the_first_word(base, real_speech, name):
    path = real_speech / "recordings" / name
    first_word = float(re.findall(r"00:00:(\S+) -->", path.with_suffix(".srt").read_text())[0].replace(",", "."))
    assert next(base.segments(path)).start == pytest.approx(first_word, abs=1)


@pytest.mark.parametrize("seconds", [3, 5, 9, 13])
def test_the_first_cue_after_music_that_the_detector_half_believes_is_on_time(base, real_speech, said, seconds):
    opening = load_audio(real_speech / "nonspeech/music-vibe-ace.ogg", duration=seconds)
    assert base.transcribe(joined(opening, said["en"])).segments[0].start == pytest.approx(seconds, abs=1)


@pytest.mark.parametrize("pause", [0.6, 5, 200])
def test_a_greeting_does_not_decide_the_language_of_what_follows(base, said, pause):
    transcript = base.transcribe(joined(said["en"][: SECOND * 8 // 5], hush(pause), said["de"]))
    assert transcript.language == "de"
    assert "Rückseite" in transcript.text


@pytest.mark.parametrize("options", [{}, {"mode": "chunked"}, {"timestamps": False}], ids=str)
def test_the_language_may_change_after_half_a_second(base, said, options):
    order = ["en", "de", "es", "fr", "en"]
    transcript = base.transcribe(
        joined(*(joined(said[code], hush(0.5)) for code in order)), multilingual=True, **options
    )
    found = [segment.language for segment in transcript.segments]
    assert [code for code, before in zip(found, [None, *found], strict=False) if code != before] == order


def test_late_sound_and_a_gap_keep_the_players_times(awkward):
    assert awkward("late-sound.mp4").segments[0].start == pytest.approx(5, abs=1)
    assert awkward("clock-gap.mkv").segments[-1].end == pytest.approx(32, abs=1)


def test_the_default_track_is_transcribed_and_the_other_can_be(awkward):
    assert [awkward("second-track-default.mkv", track=track).language for track in (None, 0)] == ["en", "de"]


def test_what_follows_damage_has_its_true_times(awkward):
    for name in ("damaged.mp3", "damaged.m4a"):
        with pytest.raises(AudioError, match=r"2\.2\d s of it cannot be decoded"):
            awkward(name)
        assert awkward(name, allow_damage=True).segments[-1].end == pytest.approx(67, abs=1)


def test_a_stale_header_costs_no_word(awkward):
    assert errors(KENNEDY, awkward("stale-header.wav")) == 0


def test_surround_sound_is_no_worse_than_ffmpegs_downmix(base, awkward, real_speech):
    resampler = av.AudioResampler("s16", "mono", SECOND)
    with av.open(real_speech / "awkward/surround.flac") as file:
        frames = [part for frame in [*file.decode(audio=0), None] for part in resampler.resample(frame)]
    ours = awkward("surround.flac")
    theirs = base.transcribe(np.concatenate([frame.to_ndarray()[0] for frame in frames]))
    assert errors(KENNEDY, ours) <= errors(KENNEDY, theirs)
    assert ours.text.count("country") == 2


def test_floats_at_the_scale_of_integers_are_refused(awkward):
    with pytest.raises(AudioError, match="scale"):
        awkward("scaled-float.wav")


def test_german_after_music_is_german_with_no_text_before_it(awkward):
    transcript = awkward("music-then-german.mp3")
    assert transcript.language == "de"
    assert transcript.segments[0].start >= 33


def test_three_languages_come_each_in_its_own(awkward):
    segments = awkward("three-languages.mp3", multilingual=True).segments
    assert [s.language for s in segments] == [
        "en" if s.start < 11 else "de" if s.start < 31 else "es" for s in segments
    ]
    texts = {code: "".join(s.text for s in segments if s.language == code) for code in ("en", "de", "es")}
    assert "country" in texts["en"]
    assert "Insel" in texts["de"]
    assert "viajeros" in texts["es"]


@pytest.mark.parametrize("options", [{}, {"mode": "chunked"}, {"timestamps": False}], ids=str)
def test_by_default_a_second_language_is_followed_and_one_that_was_given_is_kept(base, said, options):
    samples = joined(*(joined(said[code], hush(0.6)) for code in ("en", "en", "de", "es", "en")))
    transcript = base.transcribe(samples, **options)
    assert "Rückseite" in transcript.text
    assert {"de", "es"} <= {segment.language for segment in transcript.segments}
    assert {segment.language for segment in base.transcribe(samples, "en", **options).segments} == {None}


@pytest.mark.parametrize(
    ("codes", "pause"),
    [(("en", "de", "en"), 0), (("en", "de", "en"), 0.2), (("fr", "en", "fr"), 0.2), (("es", "en"), 0)],
    ids=str,
)
def test_a_change_of_language_needs_no_clear_pause(base, said, codes, pause):
    transcript = base.transcribe(joined(*(joined(said[code], hush(pause)) for code in codes)))
    assert tuple(code for code, _ in itertools.groupby(each.language for each in transcript.segments)) == codes


def test_lanes_follow_a_language_that_is_not_the_recordings_first(base, real_speech):
    english = [load_audio(row["path"]) for row in rows(real_speech / "librispeech")[:5]]
    german = [row for row in rows(real_speech / "fleurs") if row["language"] == "de"]
    samples = joined(*(joined(clip, hush(0.6)) for clip in [*english, *(load_audio(row["path"]) for row in german)]))
    transcript = base.transcribe(samples)
    assert [code for code, _ in itertools.groupby(each.language for each in transcript.segments)] == ["en", "de"]
    written = "".join(each.text for each in transcript.segments if each.language == "de")
    assert count_errors(" ".join(row["text"] for row in german), written, "de").wer < 0.3


def test_english_is_tried_though_an_accent_hides_it(base, real_speech):
    assert base.transcribe(load_audio(rows(real_speech / "librispeech")[6]["path"], duration=1.5)).language == "en"


@pytest.mark.parametrize(("name", "times", "pause"), [("1_lucas", 6, 0.5), ("2_yweweler", 4, 1.2)])
def test_a_word_is_written_as_often_as_it_is_said(base, real_speech, name, times, pause):
    samples = np.tile(joined(load_audio(real_speech / f"fsdd/{name}_0.wav"), hush(pause)), times)
    assert len(base.transcribe(samples, "en").text.split()) == times


def test_no_take_of_a_word_is_lost_though_it_is_misheard(base, real_speech):
    samples = np.tile(joined(load_audio(real_speech / "fsdd/7_jackson_0.wav"), hush(0.8)), 5)
    assert len(base.transcribe(samples, "en").text.split()) >= 5


def test_a_short_sentence_before_one_of_the_prompt_is_written(base, real_speech, spoken):
    question = load_audio(rows(real_speech / "librispeech")[33]["path"])
    samples, sentence = spoken[3]
    prompt = base.transcribe(samples, "en").text
    transcript = base.transcribe(joined(question, hush(0.5), samples), "en", initial_prompt=prompt)
    assert errors("What do I here seek " + sentence, transcript) <= 4


def test_words_stay_in_order_around_what_was_heard_again(base, real_speech, spoken):
    samples = joined(spoken[2][0], spoken[0][0], spoken[2][0], spoken[1][0])
    transcript = base.transcribe(samples, "en", hotwords=spoken[2][1], word_timestamps=True)
    times = [time for each in transcript.segments for word in each.words for time in (word.start, word.end)]
    assert transcript.text.count("small boat") == 2
    assert times == sorted(times)


def test_a_short_quotation_does_not_change_the_language(base, said):
    transcript = base.transcribe(joined(said["en"], hush(0.5), said["de"][: 5 * SECOND // 2], hush(0.5), said["en"]))
    assert transcript.language == "en"
    assert {segment.language for segment in transcript.segments} == {None}


def test_live_audio_follows_a_second_language(base, said):
    samples = joined(said["en"], hush(0.8), said["de"])
    stream = base.stream()
    updates = [stream.feed(samples[start : start + SECOND]) for start in range(0, len(samples), SECOND)]
    assert "Rückseite" in "".join(word.word for update in [*updates, stream.finish()] for word in update.words)


def test_an_unsure_guess_at_the_language_is_settled_by_decoding(base, real_speech):
    transcript = base.transcribe(load_audio(real_speech / "librispeech/2033-164914-0002.flac", duration=4.5))
    assert transcript.language == "en"
    assert transcript.language_probability < 0.5


def test_a_few_seconds_of_song_keep_their_words(base, real_speech):
    assert "fishin" in base.transcribe(load_audio(real_speech / "song.ogg", offset=90, duration=5), "en").text


def test_french_words_are_whole(base, real_speech):
    paths = sorted((real_speech / "fleurs").glob("*-fr-*.ogg"))[:4]
    transcripts = base.transcribe_many(paths, language="fr", word_timestamps=True)
    words = [word.word for each in transcripts for segment in each.segments for word in segment.words]
    assert any("'" in word for word in words)
    assert all(word.startswith(" ") for word in words)
