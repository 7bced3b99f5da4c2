import numpy as np
import pytest
import torch

from shardwright.errors import OptionError
from shardwright.speech.audio import load_audio
from shardwright.speech.whisper.decoding.search import Search
from shardwright.speech.whisper.decoding.state import SearchState
from tests.speech.engine.test_checking import takes
from tests.speech.whisper.toy import at, toy_audio, toy_engine


@pytest.fixture(scope="module")
def clip(example_speech):
    """The morning train was late again, so we walked to the office."""
    return load_audio(example_speech / "clip-1.flac")


@pytest.mark.parity
def test_the_rest_is_what_the_stock_model_writes_after_the_prefix(tiny, stock, processor, clip):
    (segment,) = tiny.transcribe(clip, "en", prefix="THE MORNING", timestamps=False, vad_filter=False).segments
    vocabulary = tiny.model.assets.vocabulary
    prefix = vocabulary.encode(" THE MORNING")
    assert list(segment.tokens[: len(prefix)]) == prefix
    prompt = vocabulary.prompt("en", "transcribe", timestamps=False)
    features = processor(clip, sampling_rate=16000, return_tensors="pt").input_features
    logits = stock(input_features=features, decoder_input_ids=torch.tensor([[*prompt, *segment.tokens]])).logits[0]
    logits[:, vocabulary.non_speech] = -torch.inf
    chosen = logits[len(prompt) + len(prefix) - 1 :].argmax(1).tolist()
    assert chosen == [
        *segment.tokens[len(prefix) :],
        vocabulary.end,
    ]


def test_the_prefix_has_words_of_its_own_after_a_long_silence(tiny, clip):
    audio = np.concatenate([np.zeros(40 * 16000, np.float32), clip])
    transcript = tiny.transcribe(audio, prefix="The Morning Train", word_timestamps=True, beam_size=2)
    words = transcript.segments[0].words
    assert [word.word for word in words[:3]] == [" The", " Morning", " Train"]
    assert 40 <= words[1].start < 41
    assert transcript.text.lower().count("morning") == 1
    assert "office" in transcript.text.lower()


@pytest.mark.parametrize("mode", ["sequential", "chunked", "lanes"])
def test_only_the_first_window_with_text_gets_it(scripted, mode):
    said = [at(0), 64, at(3)]
    silent = {"tokens": said, "no_speech_prob": 0.9, "avg_logprob": -2.0}
    transcript, _ = scripted([silent, said, [65, at(3)], said], 18, prefix="XY", mode=mode)
    first, *rest = (segment.text for segment in transcript.segments)
    assert first == " XYb"
    assert set(rest) == {" a"}


def test_its_segment_cannot_close_at_once():
    engine = toy_engine()
    context = engine.model.context({})
    search = Search(context=context, features=None, language="en", prefix=[at(0), 64])
    state = SearchState.zeros(1, 1, 41, context.vocabulary.size, "cpu")[0]
    search.begin(state)
    assert state.earliest_timestamp.tolist() == [at(0.02)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": "a" * 19}, "prefix has 20 tokens, and there is room for 19"),
        ({"prefix": "a" * 9, "initial_prompt": "b" * 9}, "prefix has 10 tokens, and there is room for 9"),
        ({"prefix": "a", "channels": "split"}, "prefix starts one text"),
    ],
)
def test_a_prefix_that_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(OptionError, match=message):
        toy_engine().transcribe(toy_audio(1), "en", **options)


def test_it_stays_when_speech_that_was_passed_over_is_heard_again(tiny, spoken):
    samples, _ = spoken[6]
    prefix = "He Forgot"
    transcript = tiny.transcribe(takes(samples, 1), "en", prefix=prefix, timestamps=False)
    assert transcript.text.strip().startswith(prefix)
    assert transcript.text.lower().count("forgot") == 3
