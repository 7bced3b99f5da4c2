import numpy as np
import pytest
from transformers import audio_utils

from shardwright import Turn
from shardwright.speech.audio import load_audio
from shardwright.speech.speakers import clustering
from shardwright.speech.speakers.filterbank import filterbank
from shardwright.speech.speakers.windows import LocalSpeaker
from shardwright.speech.speakers.words import with_speakers
from tests.speech.transcript.test_cues import spoken
from tests.speech.transcript.test_writers import transcript_of


def test_the_filterbank_is_kaldis_as_transformers_has_it(example_speech):
    samples = load_audio(example_speech / "clip-1.flac")
    filters = audio_utils.mel_filter_bank(257, 80, 20, 8000, 16000, None, "kaldi", triangularize_in_mel_space=True)
    window = audio_utils.window_function(400, "povey", periodic=False)
    settings = {"power": 2.0, "center": False, "preemphasis": 0.97, "remove_dc_offset": True, "log_mel": "log"}
    expected = audio_utils.spectrogram(
        samples, window, 400, 160, 512, mel_filters=filters, mel_floor=2**-23, **settings
    )
    assert filterbank(samples) == pytest.approx(expected.T, abs=0.01)


def heard(*parts, alike=0.0):
    """Each part is a voice, its seconds in a window, and its windows. Voices 0 and 1 have the cosine `alike`."""
    random = np.random.default_rng(0)
    voices = np.eye(192)
    voices[1, :2] = alike, np.sqrt(1 - alike**2)
    speakers = {}
    for voice, seconds, windows in parts:
        for _ in range(windows):
            embedding = voices[voice] + random.normal(size=192) * np.sqrt(2 / min(seconds, 4) / 192)
            speakers[LocalSpeaker(0, len(speakers), np.ones(1), embedding / np.linalg.norm(embedding), seconds)] = voice
    return speakers


def groups(speakers, fewest=1, most=200):
    people = clustering.identify(list(speakers), fewest, most)
    return sorted(sorted({speakers[each] for each in people if people[each] == one}) for one in set(people.values()))


def test_a_voice_is_one_person_in_long_turns_and_in_short_ones():
    assert groups(heard((0, 9, 5), (0, 1, 9), (1, 1.2, 9), (2, 5, 3), (2, 0.4, 3))) == [[0], [1], [2]]


def test_a_stray_sound_in_a_long_recording_is_nobody_but_a_brief_speaker_is_somebody():
    assert len(groups(heard((0, 9, 300), (1, 9, 300), (2, 5, 4), (3, 1.5, 2), (4, 1.5, 2)))) == 3


def test_a_count_parts_two_alike_voices_before_it_takes_a_stray_sound():
    speakers = heard((0, 9, 50), (1, 9, 50), (2, 1.5, 2), alike=0.8)
    assert len(groups(speakers)) == 1
    assert [[voice for voice in group if voice != 2] for group in groups(speakers, 2, 2)] == [[0], [1]]


@pytest.mark.parametrize("seconds", [0.6, 1.5])
def test_a_count_takes_a_speaker_who_says_little_before_it_halves_another(seconds):
    assert groups(heard((0, 9, 50), (1, 9, 50), (2, seconds, 2)), 3, 3) == [[0], [1], [2]]


def test_a_count_joins_the_most_alike():
    assert groups(heard((0, 9, 9), (1, 9, 9), (2, 9, 5), alike=0.4), 2, 2) == [[0, 1], [2]]


def test_past_the_limit_a_sample_is_clustered_and_all_are_identified(monkeypatch):
    monkeypatch.setattr(clustering, "_MOST_CLUSTERED", 20)
    speakers = heard((0, 5, 100), (1, 5, 100))
    assert groups(speakers) == [[0], [1]]
    assert len(clustering.identify(list(speakers), 1, 200)) == 200


def labelled(text, *turns, timed=True):
    transcript = transcript_of(spoken(text, pace=0.25), timed=timed)
    return with_speakers(transcript, [Turn(start=start, end=end, speaker=name) for name, start, end in turns])


@pytest.mark.parametrize(
    ("text", "turns", "expected"),
    [
        ("So we met. Did you go?", [("b", 0, 0.5), ("a", 0.5, 2)], "1 So we met.|2 Did you go?"),
        ("So we met. Did you go?", [("b", 0, 1), ("a", 1, 2)], "1 So we met.|2 Did you go?"),
        ("so we met at six did you go too", [("a", 0, 1.25), ("b", 1.25, 3)], "1 so we met at six|2 did you go too"),
        ("So we met at six.", [("a", 0, 0.5), ("b", 0.5, 0.75), ("a", 0.75, 2)], "1 So we met at six."),
        ("So. Yes. Then.", [("a", 0, 0.25), ("b", 0.25, 0.5), ("a", 0.5, 1)], "1 So.|2 Yes.|1 Then."),
        ("We met. It was six. I left.", [("a", 0, 2), ("b", 0.5, 1.25)], "1 We met. It was six. I left."),
        ("So we met. ~ ~ ~ ~ ~ ~ Well.", [("a", 0, 0.75), ("b", 4.5, 6)], "1 So we met.|2 Well."),
        ("We ~ met. Did you?", [("a", 0, 1), ("b", 0.5, 2)], "1 We met.|2 Did you?"),
        ("La la.", [], "1 La la."),
    ],
)
def test_the_speaker_changes_where_the_turns_and_the_text_agree(text, turns, expected):
    assert "|".join(segment.speaker[-1] + segment.text for segment in labelled(text, *turns).segments) == expected


def test_a_speaker_with_no_words_is_numbered_last():
    transcript = labelled("~ ~ We met.", ("a", 0, 0.3), ("b", 1, 2), timed=False)
    assert [turn.speaker for turn in transcript.turns] == ["Speaker 2", "Speaker 1"]
    assert transcript.segments[0].speaker == "Speaker 1"
