import io

import av
import numpy as np
import pytest

from shardwright import AudioError
from shardwright.speech.audio import load_audio
from tests.marks import broken_before

from .media import CODECS, RATE, Pipe, encode, record, sources, spoil

FRONT = {"m4a": {"movflags": "faststart"}, "mp4": {"movflags": "faststart"}}
PICTURE = b"\xff\xd8\xff\xe0\0\x10JFIF\0" + np.random.default_rng(0).bytes(65536 - 11)
APE = b"APETAGEX" + (2000).to_bytes(4, "little") + (len(PICTURE) + 32).to_bytes(4, "little") + bytes(16)
STATE_THEIR_LENGTH = sorted(set(CODECS) - {"aac", "ac3", "ogg", "ts"})


class Sink(list):
    def write(self, piece):
        self.append(bytes(piece))


def content_of(tmp_path, kind, samples, **options):
    return record(tmp_path / f"a.{kind}", samples, **{"options": FRONT.get(kind), **options}).read_bytes()


def assert_whole_or_refused(content, length):
    for make in (io.BytesIO, Pipe):
        notices = []
        read = len(load_audio(make(content), allow_damage=True, on_notice=notices.append)) / RATE
        if read > length - 0.5 and not notices:
            continue
        assert "lost" in [notice.kind for notice in notices]
        with pytest.raises(AudioError, match="allow_damage"):
            load_audio(make(content))


@pytest.mark.parametrize("kind", CODECS)
def test_files_joined_byte_by_byte_are_read_whole_or_refused(tmp_path, speech, kind):
    short, long = (content_of(tmp_path, kind, part) for part in np.split(speech[: 8 * RATE], [2 * RATE]))
    assert_whole_or_refused(short + long, 8)
    assert_whole_or_refused(long + short, 8)
    if kind != "au":  # Its reader takes all that follows for samples.
        for other in ("m4a", "mp3"):
            assert_whole_or_refused(long + content_of(tmp_path, other, speech[: 4 * RATE]), 10)


@pytest.mark.parametrize("kind", STATE_THEIR_LENGTH)
def test_a_file_that_is_shorter_than_it_states_is_refused(tmp_path, speech, kind):
    content = content_of(tmp_path, kind, speech)
    for make in (io.BytesIO, Pipe):
        with pytest.raises(AudioError, match=r"cut short: it holds [4-9]\.\d s of its 1[12]\.\d s"):
            load_audio(make(content[: len(content) * 7 // 10]))


LOSES_A_FRAME = broken_before("av", "18", "its FFmpeg drops the frame before a tag, which is reported as lost")


@pytest.mark.parametrize(
    "kind", [pytest.param(each, marks=LOSES_A_FRAME) if each == "flac" else each for each in CODECS]
)
def test_tags_cover_art_and_padding_are_no_loss(tmp_path, speech, kind):
    content = content_of(tmp_path, kind, speech[: 6 * RATE])
    for tail in (b"", bytes(2000), b"TAG" + b"t" * 125, b"ID3\3\0\0\0\4\0\0" + PICTURE, APE + PICTURE + APE):
        for make in (io.BytesIO, Pipe):
            notices = []
            load_audio(make(content + tail), on_notice=notices.append)
            assert not notices


@pytest.mark.parametrize("kind", ["mp4", "mkv", "webm", "ts", "avi"])
def test_a_picture_that_outlasts_the_sound_is_no_loss(tmp_path, speech, log, kind):
    for source in sources(record(tmp_path / f"a.{kind}", speech[: 4 * RATE], picture=0, options=FRONT.get(kind))):
        assert len(load_audio(source)) / RATE == pytest.approx(4, abs=0.2)
    assert not log.text


def test_two_tags_before_an_mp3_are_no_loss(tmp_path, speech, log):
    tag = b"ID3\3\0\0\0\4\0\0" + PICTURE
    assert len(load_audio(io.BytesIO(2 * tag + content_of(tmp_path, "mp3", speech)))) == len(speech)
    assert not log.text


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_a_streams_placeholder_is_no_length(tmp_path, speech, log, size):
    content = bytearray(content_of(tmp_path, "wav", speech))
    at = content.index(b"data") + 4
    content[at : at + 4] = size.to_bytes(4, "little")
    for make in (io.BytesIO, Pipe):
        assert np.array_equal(load_audio(make(content)), speech)
    assert not log.text


@pytest.mark.parametrize("kind", sorted(set(CODECS) - {"m4a", "mp4", "w64"}))  # FFmpeg cannot stream those.
def test_what_was_written_to_a_stream_is_whole(tmp_path, speech, log, kind):
    with av.open(str(record(tmp_path / f"a.{kind}", speech[:RATE]))) as like:
        name = like.format.name.split(",")[0]
    sink = Sink()
    with av.open(sink, "w", format={"aac": "adts"}.get(name, name)) as container:
        stream = container.add_stream(CODECS[kind], rate=48000 if kind == "ac3" else RATE, layout="mono")
        stream.bit_rate = 64000
        container.mux(encode(stream, speech))
    for make in (io.BytesIO, Pipe):
        assert len(load_audio(make(b"".join(sink)))) / RATE == pytest.approx(12, abs=0.2)
    assert not log.text


def test_samples_past_the_count_of_a_w64_header_are_not_lost_in_silence(tmp_path, speech):
    content = content_of(tmp_path, "w64", speech[:RATE]) + (speech * 32768).astype("<i2").tobytes()
    with pytest.raises(AudioError, match=r"past 1\.0 s.*about 12\.0 s"):
        load_audio(io.BytesIO(content))


def test_a_broadcast_that_leaves_its_channel_and_comes_back_is_refused(tmp_path, speech):
    first = content_of(tmp_path, "ts", speech)
    channel = {"mpegts_service_id": "2", "mpegts_pmt_start_pid": "4200", "mpegts_start_pid": "300"}
    assert_whole_or_refused(first + content_of(tmp_path, "ts", speech, options=channel) + first, 36)


@pytest.mark.parametrize(("start", "end"), [(0, 0.5), (0.25, 0.75), (0.5, 1)])
def test_a_half_zeroed_mp3_is_refused(tmp_path, speech, start, end):
    with pytest.raises(AudioError):
        load_audio(spoil(record(tmp_path / "a.mp3", speech), start, end))


def test_a_loss_of_under_a_second_is_a_notice_with_its_times(tmp_path, speech):
    notices = []
    load_audio(io.BytesIO(content_of(tmp_path, "wav", speech)[: -RATE * 3 // 5]), on_notice=notices.append)
    assert [(notice.kind, notice.start, notice.end) for notice in notices] == [("lost", 11.7, 12)]
