import io
import subprocess
import sys

import av
import numpy as np
import pytest

from shardwright import AudioError, OptionError
from shardwright.speech.audio import audio_seconds, load_audio, stream_channels

from .media import RATE, encode, record, sources


def dubbed(path, tracks, default):
    with av.open(str(path), "w") as container:
        streams = [container.add_stream("flac", rate=RATE, layout="mono") for _ in tracks]
        for stream, tags in zip(streams, [{"language": "ger"}, {"language": "eng", "title": "Dub\n"}], strict=True):
            stream.metadata.update(tags)
        if default is not None:
            streams[default].disposition = av.stream.Disposition.default.value
        for stream, samples in zip(streams, tracks, strict=True):
            container.mux(encode(stream, samples))
    return path


@pytest.mark.parametrize("default", [None, 1])
def test_the_default_track_is_read_and_the_others_are_mentioned_once(tmp_path, speech, log, default):
    tracks = [speech[: 4 * RATE], speech[4 * RATE :]]
    path = dubbed(tmp_path / "a.mkv", tracks, default)
    used = default or 0
    assert audio_seconds(path) == pytest.approx(len(tracks[used]) / RATE, abs=0.01)
    for source in sources(path):
        assert np.array_equal(load_audio(source), tracks[used])
    assert np.array_equal(load_audio(path, offset=3), tracks[used][3 * RATE :])
    assert log.text.count(f"0 (ger), 1 (eng, Dub). Track {used} is used") == len(log.records) == 4


def test_a_track_can_be_chosen(tmp_path, speech, log):
    path = dubbed(tmp_path / "a.mkv", [speech[:RATE], speech[RATE:]], 1)
    assert np.array_equal(load_audio(path, track=0), speech[:RATE])
    assert np.array_equal(next(stream_channels(path, track=0))[0], speech[:RATE])
    assert audio_seconds(path, track=0) == pytest.approx(1, abs=0.01)
    assert not log.text
    for read in (load_audio, audio_seconds):
        for track in (2, -1):
            with pytest.raises(AudioError, match=rf"no sound track {track}\. It has: 0 \(ger\), 1 \(eng, Dub\)"):
                read(path, track=track)
        with pytest.raises(OptionError, match="whole number"):
            read(path, track="eng")


def test_a_file_object_needs_only_a_read_method(tmp_path, speech):
    class Body:
        def __init__(self, content):
            self.read = io.BytesIO(content).read

    for name in ("a.wav", "a.flac"):
        assert np.array_equal(load_audio(Body(record(tmp_path / name, speech).read_bytes())), speech)


def test_reading_does_not_import_torch(example_speech):
    code = "import sys, shardwright.speech.audio as a; a.load_audio(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, example_speech / "clip-1.flac"], check=True)


@pytest.mark.parametrize("suffix", ["wav", "flac", "webm", "ogg", "m4a", "mp3"])
def test_a_file_object_is_read_from_where_it_stands(tmp_path, speech, suffix):
    path = record(tmp_path / f"a.{suffix}", speech, codec="pcm_s24le" if suffix == "wav" else None)
    for before in (512, 50_000):
        file = io.BytesIO(bytes(before) + path.read_bytes())
        file.seek(before)
        assert np.array_equal(load_audio(file), load_audio(path))


@pytest.mark.parametrize("codec", ["adpcm_ms", "adpcm_ima_wav"])
@pytest.mark.parametrize("byte_rate", [0, 2000, 16000])
def test_a_compressed_wav_is_not_measured_by_the_rate_that_it_states(tmp_path, speech, log, codec, byte_rate):
    path = record(tmp_path / "a.wav", speech, codec=codec)
    content = path.read_bytes()
    path.write_bytes(content[:28] + byte_rate.to_bytes(4, "little") + content[32:])
    whole = load_audio(path)
    assert np.array_equal(load_audio(path, offset=5, duration=1), whole[5 * RATE : 6 * RATE])
    assert audio_seconds(path) == pytest.approx(len(whole) / RATE, abs=0.2)
    assert not log.text


@pytest.mark.parametrize("codec", ["pcm_s16le", "libmp3lame"])
def test_an_avi_file_that_is_cut_short_says_so(tmp_path, speech, log, codec):
    path = record(tmp_path / "a.avi", speech, codec=codec)
    load_audio(path)
    assert not log.text
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(AudioError, match=r"is cut short.*of its 12\."):
        load_audio(path)


def test_a_broadcasts_track_is_followed_when_its_number_changes(tmp_path, speech):
    first = record(tmp_path / "a.ts", speech)
    second = record(tmp_path / "b.ts", speech[: 4 * RATE], options={"mpegts_start_pid": "300"})
    (tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes() + first.read_bytes())
    for source in sources(tmp_path / "joined.ts"):
        assert len(load_audio(source)) / RATE == pytest.approx(28, abs=0.5)


def test_a_track_that_begins_midway_leaves_the_first_one_whole(tmp_path, speech):
    first = record(tmp_path / "a.ts", np.tile(speech, 4))
    other = record(tmp_path / "b.ts", speech[: 4 * RATE], picture=0, options={"mpegts_start_pid": "300"}, codec="ac3")
    (tmp_path / "joined.ts").write_bytes(first.read_bytes() + other.read_bytes())
    whole = load_audio(first)
    assert np.allclose(load_audio(tmp_path / "joined.ts", allow_damage=True)[: 47 * RATE], whole[: 47 * RATE])


@pytest.mark.parametrize("picture", [None, 0])
def test_a_broadcast_that_goes_on_in_another_channel_is_refused(tmp_path, speech, log, picture):
    first = record(tmp_path / "a.ts", np.tile(speech, 4), picture=picture)
    channel = {"mpegts_service_id": "2", "mpegts_pmt_start_pid": "4200", "mpegts_start_pid": "300"}
    other = record(tmp_path / "b.ts", speech[: 4 * RATE], picture=picture, options=channel)
    (tmp_path / "joined.ts").write_bytes(first.read_bytes() + other.read_bytes())
    whole = load_audio(first)
    for source in sources(tmp_path / "joined.ts"):
        with pytest.raises(AudioError, match=r"past 48\.\d s.*change of channel"):
            load_audio(source)
    for source in sources(tmp_path / "joined.ts"):
        log.clear()
        assert np.array_equal(load_audio(source, allow_damage=True), whole)
        assert log.text.count("change of channel") == 1


@pytest.mark.parametrize("picture", [None, 0])
@pytest.mark.parametrize(("codec", "bits"), [("mp2", "8k"), ("mp2", "128k"), ("aac", "16k"), ("ac3", "192k")])
def test_a_whole_broadcast_gets_no_such_warning(tmp_path, speech, log, picture, codec, bits):
    path = record(tmp_path / "a.ts", np.tile(speech, 2), picture=picture, codec=codec, coding={"b": bits})
    for source in sources(path):
        assert len(load_audio(source)) / RATE == pytest.approx(24, abs=0.5)
    assert not log.text


@pytest.mark.parametrize("level", [0, 1e-4])
def test_a_silent_default_track_gives_way_to_one_with_sound(tmp_path, speech, level):
    path = dubbed(tmp_path / "a.mkv", [level * speech[: 4 * RATE], speech], None)
    *files, pipe = sources(path)
    for source in files:
        notices = []
        assert np.array_equal(load_audio(source, on_notice=notices.append), speech)
        assert "Track 1 is used" in notices[0].message
    assert audio_seconds(path) == pytest.approx(12, abs=0.01)
    assert np.array_equal(load_audio(path, offset=5), speech[5 * RATE :])
    assert np.array_equal(next(stream_channels(path))[0], speech[:RATE])
    assert len(load_audio(path, track=0)) == 4 * RATE
    with pytest.raises(AudioError, match=r"track 0 .* is silent.*--track"):
        load_audio(pipe)


def test_a_default_track_that_only_starts_in_silence_is_kept(tmp_path, speech):
    late = np.concatenate([np.zeros(20 * RATE, np.float32), speech[: 2 * RATE]])
    for source in sources(dubbed(tmp_path / "a.mkv", [late, speech], None)):
        assert np.array_equal(load_audio(source), late)


def test_a_file_object_that_stands_at_its_end_is_not_called_empty(tmp_path, speech):
    file = io.BytesIO()
    file.write(record(tmp_path / "a.wav", speech).read_bytes())
    with pytest.raises(AudioError, match=r"at its end.*seek\(0\)"):
        load_audio(file)
