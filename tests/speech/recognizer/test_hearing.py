import pytest

from shardwright import SpeechEngine, Word
from shardwright.speech.audio import load_audio
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.recognizer.evidence import holds_speech
from shardwright.speech.recognizer.hearing import hear
from shardwright.speech.recognizer.protocol import Token
from shardwright.speech.vad.regions import Stretch
from shardwright.speech.vad.windows import Window
from tests.speech.engine.beeps import beeps
from tests.speech.recognizer.pitches import Pitches, pitch_engine
from tests.speech.sounds import hush

TUNE = ["low", "high", "middle"] * 3
PLAIN = Stretch(16000, 32000, 0.95, True)
FAINT = Stretch(16000, 32000, 0.7, True)
SUSPECT = Stretch(16000, 24000, 0.6, False)


@pytest.fixture
def little_room(monkeypatch):
    """The network stops after three words."""
    tokens = Pitches.tokens

    def limited(self, samples):
        found = tokens(self, samples)
        return found if len(found) <= 6 else [*found[:5], found[5]._replace(cut_short=True)]

    monkeypatch.setattr(Pitches, "tokens", limited)


def test_a_window_whose_text_does_not_fit_is_split_until_it_does(little_room):
    transcript = pitch_engine(timed=False).transcribe(beeps(*TUNE), vad_filter=False)
    assert transcript.text.split() == TUNE
    assert transcript.notices == ()
    assert max(len(segment.text.split()) for segment in transcript.segments) <= 3


def test_the_users_own_limit_cuts_the_text_with_a_notice(little_room):
    engine = pitch_engine(timed=False, honours=frozenset({"max_new_tokens"}))
    transcript = engine.transcribe(beeps(*TUNE), vad_filter=False, max_new_tokens=6)
    assert transcript.text.split() == TUNE[:3]
    assert [(notice.kind, notice.start, notice.end) for notice in transcript.notices] == [("doubted", 0, 9)]


def scripted(window, *answers):
    """The seconds of each job, and each word's text and start, if the network gives these tokens in turn."""
    steps = hear(window, None, TranscribeOptions())
    jobs = list(next(steps))
    with pytest.raises(StopIteration) as stop:
        for tokens in answers:
            jobs += steps.send([tokens])
    return [len(job.samples) / 16000 for job in jobs], [
        (each.word.word, each.word.start) for each in stop.value.value[0]
    ]


def test_a_word_amid_noise_that_got_no_text_is_heard_again_on_its_own():
    assert scripted(Window(0, hush(5), (PLAIN,)), [], [Token(0, " six", 0.15, 0.5)]) == ([5, 1.3], [(" six", 1)])


def test_a_faint_voice_that_was_passed_over_gets_its_words_in_their_place():
    window = Window(0, hush(6), (Stretch(16000, 48000, 0.6, True), Stretch(64000, 80000, 0.95, True)))
    found = scripted(window, [Token(0, " loud", 4, 5)], [Token(0, " faint", 0.15, 2)])
    assert found == ([6, 2.3], [(" faint", 1), (" loud", 4)])


def test_a_window_full_of_speech_that_got_no_text_is_heard_in_halves_but_not_for_ever():
    lengths, words = scripted(Window(0, hush(24), (Stretch(0, 24 * 16000, 0.95, True),)), *[[]] * 7)
    assert (len(lengths), words) == (7, [])
    assert sum(lengths) == pytest.approx(3 * 24)


@pytest.mark.parametrize(
    ("stretches", "text", "probability", "start", "expected"),
    [
        (None, "Oh", 0.1, 1, True),
        ((PLAIN,), "Hmm", 0.1, 1, True),
        ((FAINT,), "Nine", 0.45, 1, True),
        ((FAINT,), "Ha", 0.25, 1, False),
        ((FAINT,), "Hmm", 0.9, 1, False),
        ((SUSPECT,), "Two", 0.8, 1, True),
        ((SUSPECT,), "Two", 0.8, 4, False),
        ((SUSPECT,), "Oh", 0.5, 1, False),
        ((), "Yeah", 0.9, 1, False),
        ((), "I think we have to go", 0.55, 1, False),
        ((), "Come on, darling, oh sweet darling", 0.85, 1, True),
    ],
)
def test_the_less_the_detector_heard_the_more_it_takes(stretches, text, probability, start, expected):
    words = [Word(word=f" {word}", start=start, end=start + 0.3, probability=probability) for word in text.split()]
    assert holds_speech(Window(0, hush(5), stretches), words) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parakeet", "granite"])
def test_real_models_keep_quiet_on_noise_and_hear_faint_speech(real_speech, name):
    engine = SpeechEngine.from_pretrained(name)
    noises = sorted((real_speech / "nonspeech").glob("*.ogg"))
    assert sum(bool(transcript.text) for transcript in engine.transcribe_many(noises)) <= 2
    digits = sorted((real_speech / "fsdd").glob("*_0.wav"))
    assert sum(not transcript.text for transcript in engine.transcribe_many(digits)) <= 3
    assert "fellow americans" in engine.transcribe(load_audio(real_speech / "formats/jfk.flac") * 0.003).text.lower()
