import contextlib
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from openai.types import Model
from openai.types.audio import Transcription, TranscriptionVerbose, TranslationVerbose
from openai.types.shared import ErrorObject
from websockets.exceptions import InvalidStatus

from tests.speech.server.running import CLIP, CLIPS, FORM, answer, pcm, wav

ALL = range(1, 9)


@pytest.fixture(scope="module")
def expected(engine):
    return engine.transcribe(CLIP)


def strictly(kind, parsed):
    """The client builds its objects unchecked. Here each field must be there, and of its type."""
    return kind.model_validate(parsed.to_dict(), strict=True)


def refusal(server, file=CLIP, **fields):
    with pytest.raises(openai.BadRequestError) as raised:
        server.transcribe(file, **fields)
    return ErrorObject.model_validate(raised.value.body, strict=True)


def test_json_is_the_default(server, expected):
    found = strictly(Transcription, server.transcribe())
    assert "late again" in found.text
    assert (found.text, found.usage.seconds) == (expected.text, expected.duration)


@pytest.mark.parametrize("format", ["text", "srt", "vtt"])
def test_text_and_subtitles_are_the_librarys(server, expected, format):
    assert server.transcribe(response_format=format) == expected.render(format.replace("text", "txt"))


@pytest.mark.parametrize("granularities", [[], ["segment"], ["word"], ["word", "segment"]], ids="+".join)
def test_verbose_json_has_the_granularities_that_were_asked_for(server, engine, granularities):
    found = server.transcribe(response_format="verbose_json", timestamp_granularities=granularities)
    found = strictly(TranscriptionVerbose, found)
    expected = engine.transcribe(CLIP, word_timestamps="word" in granularities)
    assert (found.language, found.duration, found.text) == ("english", expected.duration, expected.text)
    words = [(w.word.strip(), w.start, w.end) for s in expected.segments for w in s.words or ()]
    assert [(w.word, w.start, w.end) for w in found.words or ()] == words
    segments = [] if granularities == ["word"] else [(s.start, s.end, s.text, s.tokens) for s in expected.segments]
    assert [(s.start, s.end, s.text, tuple(s.tokens)) for s in found.segments or ()] == segments


def test_silence_has_no_text_and_no_language(server):
    found = strictly(TranscriptionVerbose, server.transcribe(wav(bytes(32000)), response_format="verbose_json"))
    assert (found.text, found.language, found.segments) == ("", "unknown", [])


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"language": "de"}, {"language": "de"}),
        ({"languages": ["de"]}, {"language": "de"}),
        ({"prompt": "all in lower case"}, {"initial_prompt": "all in lower case"}),
        ({"prompt": "Early. " * 500 + "go " * 223}, {"initial_prompt": "go " * 223}),
        ({"keywords": ["Ferry", "noon"]}, {"hotwords": "Ferry, noon"}),
        ({"keywords": ["New York"]}, {"hotwords": "New York,"}),
        ({"temperature": 0.3}, {"temperature": 0.3}),
        ({"temperature": 1e-44, "chunking_strategy": "auto"}, {}),
        ({"chunking_strategy": {"type": "server_vad"}}, {}),
        ({"extra_body": {"beam_size": 2, "timestamps": False}}, {"beam_size": 2, "timestamps": False}),
        ({"extra_body": {"suppress_tokens": [-1, 11]}}, {"suppress_tokens": [-1, 11]}),
        ({"extra_body": {"clip_timestamps": "1,2.5", "logprob_threshold": "none"}}, {"clip_timestamps": [1, 2.5]}),
    ],
    ids=lambda fields: " ".join(fields),
)
def test_fields_reach_the_model(server, engine, fields, options):
    found = server.transcribe(response_format="verbose_json", **fields).segments[0]
    expected = engine.transcribe(CLIP, **options).segments[0]
    assert (found.text, found.temperature) == (expected.text, expected.temperature)
    assert found.avg_logprob == pytest.approx(expected.avg_logprob, abs=1e-4)


def test_the_language_is_detected_among_those_that_are_possible(server, expected):
    found = strictly(Transcription, server.transcribe(languages=["de", "en-GB", "fr"]))
    assert (found.text, [each.code for each in found.languages]) == (expected.text, ["en"])
    (other,) = server.transcribe(languages=["de", "fr"], extra_body={"temperature": [0]}).languages
    assert other.code in ("de", "fr")
    assert server.transcribe(wav(bytes(32000))).languages == []


def test_logprobs_are_those_that_the_search_summed(server):
    fields = {"language": "en", "extra_body": {"timestamps": False, "suppress_tokens": "[]", "suppress_blank": False}}
    (segment,) = server.transcribe(response_format="verbose_json", **fields).segments
    found = strictly(Transcription, server.transcribe(include=["logprobs"], **fields))
    assert bytes(int(byte) for each in found.logprobs for byte in each.bytes).decode() == found.text
    assert len(found.logprobs) == len(segment.tokens)
    # The search's sum also has the end token's, which is nearly certain.
    total = segment.avg_logprob * (len(segment.tokens) + 1)
    assert sum(each.logprob for each in found.logprobs) == pytest.approx(total, abs=0.1)


def test_logprobs_spell_a_prefix_too(server):
    found = server.transcribe(include=["logprobs"], extra_body={"prefix": "The Morning Train"})
    assert found.text.startswith("The Morning Train ")
    assert "".join(each.token for each in found.logprobs) == found.text


def test_streamed_logprobs_spell_their_deltas(server, expected):
    with server.client() as client:
        *deltas, done = client.audio.transcriptions.create(model="any", file=CLIP, stream=True, include=["logprobs"])
    assert ["".join(each.token for each in event.logprobs) for event in deltas] == [event.delta for event in deltas]
    assert "".join(each.token for each in done.logprobs) == done.text == expected.text
    assert [each.code for each in done.languages] == ["en"]


@pytest.mark.parametrize(("pause", "chunks"), [(400, 2), (3000, 1)])
def test_server_vad_cuts_at_the_pauses_that_it_is_given(server, pause, chunks):
    samples = pcm(3) + bytes(32000) + pcm(5) + bytes(4 * 32000)
    strategy = {"type": "server_vad", "silence_duration_ms": pause}
    found = server.transcribe(wav(samples), response_format="verbose_json", chunking_strategy=strategy)
    assert len({segment.seek for segment in found.segments}) == chunks
    assert "small boat" in found.text
    assert "after lunch" in found.text
    assert found.duration == len(samples) / 32000


def test_server_vad_gives_no_text_where_it_finds_no_turn(server):
    found = server.transcribe(wav(bytes(32000)), chunking_strategy={"type": "server_vad", "threshold": 0.6})
    assert (found.text, found.usage.seconds) == ("", 1)


def test_translations_translate(server, engine):
    with server.client() as client:
        found = client.audio.translations.create(model="whisper-1", file=CLIP, response_format="verbose_json")
    found, expected = strictly(TranslationVerbose, found), engine.transcribe(CLIP, task="translate")
    assert (found.language, found.text) == ("english", expected.text)
    assert found.segments[0].avg_logprob == pytest.approx(expected.segments[0].avg_logprob, abs=1e-4)


def test_streamed_deltas_add_up_to_the_text(server, engine, tmp_path):
    (path := tmp_path / "long.wav").write_bytes(wav(pcm(*ALL, 1, 2)))
    with server.client() as client:
        *deltas, done = client.audio.transcriptions.create(model="any", file=path, stream=True)
    assert len(deltas) > 1
    assert {event.type for event in deltas} == {"transcript.text.delta"}
    assert done.type == "transcript.text.done"
    assert "".join(event.delta for event in deltas) == done.text == engine.transcribe(path).text


def test_every_model_name_stands_for_the_one_that_is_loaded(server, expected):
    with server.client() as client:
        assert [strictly(Model, model).id for model in client.models.list()] == ["openai/whisper-tiny"]
        assert client.models.retrieve("whisper-1").id == "openai/whisper-tiny"
        assert client.audio.transcriptions.create(model="openai/whisper-base", file=CLIP).text == expected.text


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"response_format": "docx"}, "response_format", "diarized_json"),
        ({"include": ["logprobs"], "response_format": "srt"}, "include", "json"),
        ({"known_speaker_names": ["Ann"]}, "known_speaker_names", "does not support"),
        ({"extra_body": {"beamsize": 5}}, "beamsize", "Did you mean 'beam_size'"),
        ({"extra_body": {"beam_size": 11}}, "beam_size", "limit of 10"),
        ({"extra_body": {"check_every": 99}}, "check_every", "does not support"),
        ({"extra_body": {"vad_filter": "maybe"}}, "vad_filter", "true or false"),
        ({"extra_body": {"max_line_width": 20}}, "max_line_width", "srt or vtt"),
        ({"keywords": ["ferry"], "extra_body": {"hotwords": "noon"}}, "keywords", "not both"),
        ({"chunking_strategy": {"type": "server_vad", "threshold": 2}}, "chunking_strategy[threshold]", "0 to 1"),
        ({"chunking_strategy": '{"type": "server_vad", "threshold": 2}'}, "chunking_strategy[threshold]", "0 to 1"),
        ({"chunking_strategy": "{type: server_vad}"}, "chunking_strategy", "JSON"),
        ({"temperature": 1.5}, "temperature", "0 to 1"),
        ({"temperature": "nan"}, "temperature", "not nan"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities", "verbose_json"),
        ({"stream": True, "response_format": "srt"}, "response_format", "stream"),
        ({"languages": ["de", "fr"], "language": "de"}, "languages", "not both"),
        ({"languages": ["de", "klingon"]}, None, "klingon"),
        ({"language": "klingon"}, None, "klingon"),
        ({"extra_body": {"track": "first"}}, "track", "whole number"),
        ({"extra_body": {"track": 1}}, "file", "no sound track 1"),
        ({"keywords": ["word " * 300]}, "keywords", "tokens"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(server, fields, param, words):
    error = refusal(server, **fields)
    assert (error.type, error.param) == ("invalid_request_error", param)
    assert words in error.message


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"Some notes. " * 99, "not a recording"), (CLIP.read_bytes()[:9000], "cut short")],
    ids=["empty", "text", "cut"],
)
def test_unreadable_audio_gets_its_cause(server, content, cause, stream):
    error = refusal(server, ("talk.flac", content), stream=stream)
    assert (error.param, error.code) == ("file", "invalid_audio")
    assert error.message.startswith("The upload ")
    assert cause in error.message


def test_allow_damage_gives_what_is_left(server):
    content = CLIP.read_bytes()
    assert "morning train" in server.transcribe(content[: len(content) // 2], extra_body={"allow_damage": True}).text


@pytest.mark.parametrize("headers", [FORM, {"Content-Type": "application/json"}, {}])
def test_a_body_that_is_no_form_is_refused(server, headers):
    with server.begin(headers | {"Content-Length": 2}, b"{}") as connection:
        status, body = answer(connection)
    assert (status, body["error"]["type"]) == (400, "invalid_request_error")


def test_a_wrong_route_or_method_gets_the_same_kind_of_error(server):
    for path, expected in (("/v1/chat", 404), ("/v1/audio/transcriptions", 405)):
        status, body = server.get(path)
        assert status == expected
        assert ErrorObject.model_validate(body["error"]).message


@pytest.mark.parametrize("path", ["/v1/responses", "/realtime", "/v1/audio/transcriptions"])
def test_an_unknown_websocket_is_a_404_that_names_it_and_the_routes(server, path):
    with pytest.raises(InvalidStatus, match="404") as raised:
        server.live(path=path).__enter__()
    message = json.loads(raised.value.response.body)["error"]["message"]
    assert message.startswith(f"This server has no WebSocket route {path}.")
    assert "/v1/realtime" in message


def test_a_playlist_opens_no_file_and_no_url(server):
    (beside := server.folder / "work" / "beside.flac").write_bytes(CLIP.read_bytes())
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:4,\n{}\n#EXT-X-ENDLIST\n"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        uploads = [
            ("list.ffconcat", "ffconcat version 1.0\nfile beside.flac\n"),
            ("list.m3u8", playlist.format(beside)),
            ("list.m3u8", playlist.format(f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp3")),
            (str(beside), "The name is not a path."),
        ]
        for name, text in uploads:
            assert refusal(server, (name, text.encode())).code == "invalid_audio"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    beside.unlink()


def test_an_upload_leaves_no_file_behind(server):
    work = server.folder / "work"
    assert "late again" in server.transcribe(("../kept.wav", wav(pcm(1) + bytes(2 << 20)))).text
    server.wait_for(requests=0)
    assert sorted(path.name for path in server.folder.rglob("*")) == ["log", "work"]
    for descriptor in Path(f"/proc/{server.process.pid}/fd").glob("*"):
        with contextlib.suppress(FileNotFoundError):
            assert str(work) not in os.readlink(descriptor)


def test_concurrent_requests_get_their_own_text_and_a_failure_harms_none(server, engine):
    paths = [CLIPS / f"clip-{number}.flac" for number in range(1, 6)]
    with ThreadPoolExecutor(6) as pool:
        found = pool.map(server.transcribe, paths)
        assert refusal(server, CLIP.read_bytes()[:9000]).code == "invalid_audio"
        assert [item.text for item in found] == [item.text for item in engine.transcribe_many(paths)]


@pytest.mark.slow
def test_a_short_request_passes_long_ones_and_those_that_leave_are_dropped(server):
    long = wav(pcm(*ALL) * 40)
    with server.begin_upload(long, stream="true") as streamed, server.begin_upload(long):
        assert streamed.getresponse().readline().startswith(b"data: ")  # Both slots are in use.
        assert "late again" in server.transcribe().text
        server.wait_for(requests=2)
    server.wait_for(requests=0)
    assert "late again" in server.transcribe().text
