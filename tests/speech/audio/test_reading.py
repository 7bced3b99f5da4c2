import io
import socket
import wave

import av
import numpy as np
import pytest
import torch

from shardwright import AudioError, OptionError
from shardwright.speech.audio import audio_seconds, load_audio, stream_audio


def tone(seconds, rate=16000, hertz=440):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def noise(seconds):
    return np.random.default_rng(0).uniform(-0.3, 0.3, seconds * 16000).astype(np.float32)


def write(path, channels, rate=16000, codec="pcm_s16le"):
    channels = np.atleast_2d(channels)
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(channels)]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(channels.T.reshape(1, -1).copy(), format="flt", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * 16000 / len(samples)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "channels"),
    [
        ("a.wav", "pcm_u8", 8000, 1),
        ("a.wav", "pcm_s24le", 96000, 8),
        ("a.flac", "flac", 44100, 6),
        ("a.mp3", "libmp3lame", 44100, 2),
        ("a.m4a", "aac", 22050, 2),
        ("a.webm", "libopus", 48000, 1),
    ],
)
def test_any_container_rate_and_channel_count_gives_the_same_sound(tmp_path, name, codec, rate, channels):
    path = write(tmp_path / name, np.tile(tone(2, rate), (channels, 1)), rate, codec)
    samples = load_audio(path)
    assert samples.dtype == np.float32
    assert len(samples) / 16000 == pytest.approx(2, abs=0.06) == audio_seconds(path)
    assert pitch(samples) == pytest.approx(440, abs=1)
    assert samples.std() == pytest.approx(tone(1).std(), rel=0.1)


def test_a_file_object_a_pipe_and_an_odd_name_read_like_a_path(tmp_path):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    path = write(tmp_path / "a.flac", noise(2), codec="flac")
    expected, content = load_audio(path), path.read_bytes()
    for source in (io.BytesIO(content), Pipe(content), str(path.rename(tmp_path / "concat:ü %d?.mp3"))):
        assert np.array_equal(load_audio(source), expected)
    with pytest.raises(AudioError, match="from a pipe"):
        load_audio(Pipe(write(tmp_path / "a.m4a", noise(20), codec="aac").read_bytes()))


def test_arrays_of_each_kind_give_the_same_samples():
    pcm = (noise(2) * 32768).astype(np.int16)
    expected = pcm.astype(np.float32) / 32768
    stereo = np.stack([expected, expected])
    for source in (pcm, pcm.astype(np.int32) << 16, expected.astype(np.float64), torch.tensor(stereo), stereo.T):
        assert np.array_equal(load_audio(source), expected)


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.flac", "flac")])
@pytest.mark.parametrize("offset", [0.5, 7.25])
def test_a_slice_is_that_part_of_the_whole(tmp_path, name, codec, offset):
    path, start = write(tmp_path / name, noise(10), codec=codec), int(offset * 16000)
    assert np.array_equal(load_audio(path, offset=offset, duration=1.5), load_audio(path)[start : start + 24000])


def test_channels_that_cancel_keep_their_sound():
    samples = noise(3)
    assert np.array_equal(load_audio(np.stack([samples, -samples])), samples)
    assert np.array_equal(load_audio(np.stack([0 * samples, samples])), samples / 2)


def test_a_stream_that_changes_its_rate_midway_is_read_to_its_end(tmp_path):
    parts = [write(tmp_path / f"{rate}.aac", tone(2, rate, rate // 100), rate, "aac") for rate in (44100, 22050)]
    samples = load_audio(io.BytesIO(b"".join(part.read_bytes() for part in parts)))
    assert (pitch(samples[:24000]), pitch(samples[-24000:])) == pytest.approx((441, 220), abs=2)


def test_a_long_file_comes_in_small_blocks(tmp_path):
    assert {len(block) for block in stream_audio(write(tmp_path / "a.wav", tone(20, 8000), 8000))} == {16000}


def test_files_that_cannot_be_used_are_named_with_the_cause(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "notes.wav").write_text("These are notes.\n" * 50)
    (tmp_path / "words.srt").write_text("1\n00:00:00,000 --> 00:00:02,500\nGood day.\n\n")
    with wave.open(str(tmp_path / "header.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
    causes = {"empty.wav": "is empty", "notes.wav": "damaged", "words.srt": "no sound track", "": "directory"}
    for name, cause in (causes | {"header.wav": "no sound", "gone.wav": "No such file"}).items():
        for read in (load_audio, audio_seconds):
            with pytest.raises(AudioError, match=cause) as caught:
                read(tmp_path / name)
            assert str(tmp_path / name) in str(caught.value)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.array([0.0, np.nan]), "NaN"),
        (np.array([0.0, 9000.0]), "32768"),
        (np.zeros(0), "no sound"),
        (np.zeros((80, 3000)), "shape"),
        (np.zeros(9, np.int64), "int16"),
        (b"RIFF", "not a bytes"),
        (io.StringIO("RIFF"), "'rb'"),
    ],
    ids=range(7),
)
def test_what_is_not_audio_is_refused(source, cause):
    with pytest.raises(AudioError, match=cause):
        load_audio(source)


def test_a_slice_outside_the_recording_is_refused():
    with pytest.raises(AudioError, match="no sound after 5 s"):
        load_audio(tone(1), offset=5)
    with pytest.raises(OptionError, match="offset"):
        load_audio(tone(1), offset=-1)


def test_a_playlist_opens_no_other_file_and_no_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "other.mp3", tone(1), codec="libmp3lame")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/other.mp3"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n".format
        lists = {
            "a.m3u8": playlist("other.mp3"),
            "b.m3u8": playlist(url),
            "c.wav": "ffconcat version 1.0\nfile other.mp3\n",
        }
        for name, text in lists.items():
            (tmp_path / name).write_text(text)
        for source in (*lists, url):
            with pytest.raises(AudioError):
                load_audio(source)
        with pytest.raises(BlockingIOError):
            server.accept()
    for name in ("a.m3u8", "c.wav"):  # FFmpeg left to itself does follow them.
        with av.open(name) as container:
            assert container.streams.audio
