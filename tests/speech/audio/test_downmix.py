import io
import wave

import av
import numpy as np
import pytest

from shardwright.speech.audio import load_audio, stream_channels

from .media import RATE, Pipe, record, seconds, sources, time_of


@pytest.mark.parametrize(("name", "layout"), [("a.flac", "5.1(side)"), ("a.wav", "7.1"), ("a.wav", "3.0")])
def test_surround_is_mixed_down_as_ffmpeg_does_it(tmp_path, speech, name, layout):
    count = len(av.AudioLayout(layout).channels)
    path = record(tmp_path / name, speech[: count * RATE].reshape(count, -1), layout=layout)
    with av.open(str(path)) as container:
        resampler = av.AudioResampler("s16", "mono")
        frames = [out.to_ndarray()[0] for frame in container.decode() for out in resampler.resample(frame)]
    assert np.abs(load_audio(path) - np.concatenate(frames) / 32768).max() <= 1e-4


def test_speech_that_is_only_in_the_bass_channel_is_kept(tmp_path, speech):
    planes = np.zeros((6, RATE), np.float32)
    planes[3] = seconds(speech, 1, 2)
    assert np.array_equal(load_audio(record(tmp_path / "a.wav", planes, layout="5.1")), planes[3])


def test_channels_with_no_stated_places_are_averaged(tmp_path, speech):
    planes = speech.reshape(6, -1)
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((6, 2, RATE, 0, "NONE", ""))
        file.writeframes((planes.T * 32768).astype(np.int16).tobytes())
    assert np.abs(load_audio(tmp_path / "a.wav") - planes.mean(axis=0)).max() <= 1e-6


def test_channels_come_apart_from_files_and_arrays(tmp_path, speech):
    planes = speech.reshape(2, -1)
    for source in (*sources(record(tmp_path / "a.flac", planes, layout="stereo")), planes, planes.T):
        assert np.array_equal(np.concatenate(list(stream_channels(source)), axis=1), planes)
    slow = np.concatenate(list(stream_channels(planes, sample_rate=8000)), axis=1)
    assert np.array_equal(slow[1], load_audio(planes[1], sample_rate=8000))


def test_split_channels_start_at_an_offset_and_come_in_short_blocks(tmp_path, speech):
    planes = speech.reshape(2, -1)
    for source in (*sources(record(tmp_path / "a.flac", planes, layout="stereo")), planes):
        blocks = list(stream_channels(source, offset=3.5, block_seconds=0.25))
        assert max(block.shape[1] for block in blocks) == 4000
        assert np.array_equal(np.concatenate(blocks, axis=1), planes[:, 56000:])


def test_split_channels_keep_the_clock(tmp_path, speech):
    path = record(tmp_path / "a.mkv", speech.reshape(2, -1), lambda time: 2 + 3 * (time > 2), layout="stereo")
    planes = np.concatenate(list(stream_channels(path)), axis=1)
    assert time_of(seconds(speech, 9, 11), planes[1]) == pytest.approx(8, abs=0.07)


def test_channels_keep_their_places_when_their_number_changes(tmp_path, speech):
    mono = record(tmp_path / "a.aac", seconds(speech, 4, 7)).read_bytes()
    stereo = record(tmp_path / "a.aac", speech[: 4 * RATE].reshape(2, -1), layout="stereo").read_bytes()
    notices = []
    planes = np.concatenate(list(stream_channels(io.BytesIO(mono + stereo + mono), on_notice=notices.append)), axis=1)
    assert time_of(seconds(speech, 0, 2), planes[0]) == pytest.approx(3, abs=0.25)
    assert time_of(seconds(speech, 2, 4), planes[1]) == pytest.approx(3, abs=0.25)
    assert not planes[1, : 2 * RATE].any()
    assert not planes[1, -2 * RATE :].any()
    assert [time for notice in notices for time in (notice.start, notice.end)] == pytest.approx([0, 3, 5, 8], abs=0.4)


def test_a_pipe_that_gains_a_channel_loses_no_sound(tmp_path, speech, log):
    mono = record(tmp_path / "a.aac", seconds(speech, 4, 7)).read_bytes()
    stereo = record(tmp_path / "a.aac", speech[: 4 * RATE].reshape(2, -1), layout="stereo").read_bytes()
    (plane,) = np.concatenate(list(stream_channels(Pipe(mono + stereo))), axis=1)
    assert time_of(seconds(speech, 2, 4), plane) == pytest.approx(3, abs=0.25)
    assert "has 2 and not 1 channels" in log.text
