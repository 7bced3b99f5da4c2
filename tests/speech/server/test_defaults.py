"""`serve`'s flags are each request's defaults."""

import pytest

from shardwright import OptionError
from shardwright.speech.options import TranscribeOptions
from shardwright.speech.server.decoding import Defaults, read_decoding
from shardwright.speech.server.limits import Limits
from shardwright.speech.server.values import Values
from shardwright.speech.server.worker import Worker
from tests.speech.recognizer.pitches import pitch_engine
from tests.speech.server.running import CLIP, TRANSCRIPTIONS, in_process, pcm, spoken

NO_COMMA = {"suppress_tokens": [-1, 11], "initial_prompt": "all in lower case", "mode": "sequential"}


@pytest.fixture
def client(engine):
    with in_process(
        engine, defaults=Defaults(language="en", options=NO_COMMA, cues={"max_words_per_line": 3})
    ) as client:
        yield client


@pytest.mark.parametrize(
    ("fields", "options", "cues"),
    [
        ({}, NO_COMMA, {"max_words_per_line": 3}),
        (
            {"prompt": "Hello.", "suppress_tokens": "-1", "max_words_per_line": "none", "highlight_words": "true"},
            {"initial_prompt": "Hello."},
            {"highlight_words": True},
        ),
    ],
    ids=["defaults", "fields"],
)
def test_subtitles_are_the_librarys_under_the_same_options(client, engine, fields, options, cues):
    found = client.post(TRANSCRIPTIONS, files={"file": CLIP.read_bytes()}, data={"response_format": "srt", **fields})
    assert found.text == engine.transcribe(CLIP, "en", word_timestamps=True, **options).render("srt", **cues)


@pytest.mark.parametrize(("query", "has_comma"), [("", False), ("suppress_tokens=-1&prompt=Well, well.", True)])
def test_a_live_stream_takes_the_defaults_that_apply_to_it(client, query, has_comma):
    with client.websocket_connect(f"/v1/audio/live?{query}") as socket:
        socket.send_bytes(pcm(1))
        socket.send_text("end")
        messages = [socket.receive_json()]
        while messages[-1]["type"] == "update":
            messages.append(socket.receive_json())
    assert "late again" in spoken(messages)
    assert ("," in spoken(messages)) == has_comma


@pytest.mark.parametrize(
    ("defaults", "fields", "expected"),
    [
        ({"beam_size": 5, "patience": 2}, {"temperature": 0.3}, {"temperature": (0.3,)}),
        ({"beam_size": 5, "patience": 2}, {"beam_size": 1}, {}),
        ({"beam_size": 5}, {"patience": 2}, {"beam_size": 5, "patience": 2}),
        ({"beam_size": 20}, {"beam_size": 20}, {"beam_size": 20}),
        ({"temperature": [0.5]}, {"beam_size": 2}, {"beam_size": 2}),
        ({"temperature": [0.5]}, {"temperature": 0}, {}),
        ({"temperature": [0]}, {"temperature": 0}, {"temperature": [0]}),
        ({}, {"temperature": [0]}, {"temperature": [0]}),
        ({"multilingual": True}, {"language": "de"}, {}),
        ({"hotwords": "noon"}, {"keywords": ["ferry"]}, {"hotwords": "ferry"}),
    ],
)
def test_a_default_gives_way_to_what_a_request_asks(defaults, fields, expected):
    decoding = read_decoding(Values.from_json(fields), Defaults(options=defaults), Limits())
    assert TranscribeOptions(**decoding.options) == TranscribeOptions(**expected)


@pytest.mark.parametrize(
    "defaults", [Defaults(options={"beam_size": 2}), Defaults(language="fr"), Defaults(cues={"broadcast": True})]
)
def test_a_default_that_the_model_cannot_honour_is_refused_at_the_start(defaults):
    with pytest.raises(OptionError, match="pitches"):
        Worker(pitch_engine(timed=False), Limits(), defaults=defaults)
