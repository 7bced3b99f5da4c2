import io
import subprocess
import sys

import av
import numpy as np
import pytest

from shardwright import AudioError, OptionError
from shardwright.speech.audio import audio_seconds, load_audio, stream_audio, stream_channels

from .media import RATE, Pipe, encode, record, sources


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


@pytest.mark.parametrize("name", ["a.wav", "a.ogg", "a.webm", "a.mp3", "a.aac", "a.ts", "a.flac", "a.aiff"])
def test_short_blocks_follow_a_pipe_closely(tmp_path, speech, name):
    class Live(Pipe):
        """Has a few bytes ready at a time, and would wait for a full read."""

        def read1(self, size):
            return super().read1(min(size, 200))

    path = record(tmp_path / name, speech, options={"page_duration": "100000"} if name == "a.ogg" else None)
    pipe = Live(path.read_bytes())
    blocks = []
    delays = []
    for block in stream_audio(pipe, block_seconds=0.1):
        delays.append(12 * pipe.tell() / path.stat().st_size - sum(map(len, blocks)) / RATE)
        blocks.append(block)
    assert max(map(len, blocks)) == 1600
    assert np.array_equal(np.concatenate(blocks), load_audio(Pipe(path.read_bytes())))
    assert max(delays) < {"a.flac": 1.5, "a.mp3": 0.8, "a.aiff": 0.6}.get(name, 0.4)


def test_a_file_object_needs_only_a_read_method(tmp_path, speech):
    class Body:
        def __init__(self, content):
            self.read = io.BytesIO(content).read

    for name in ("a.wav", "a.flac"):
        assert np.array_equal(load_audio(Body(record(tmp_path / name, speech).read_bytes())), speech)


def test_reading_does_not_import_torch(example_speech):
    code = "import sys, shardwright.speech.audio as a; a.load_audio(sys.argv[1]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, example_speech / "clip-1.flac"], check=True)
