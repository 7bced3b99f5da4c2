import io
import os
import subprocess
import sys

import numpy as np
import pytest

from shardwright import AudioError, OptionError
from shardwright.speech.audio import load_audio, stream_audio
from tests.marks import broken_before

from .media import RATE, Pipe, record, sources


class Live(Pipe):
    """Has a few bytes ready at a time, and would wait for a full read."""

    def read1(self, size):
        return super().read1(min(size, 201))


def follow(content, **options):
    """The samples of 12 s of `content`, and the most seconds by which they lagged behind its bytes."""
    pipe = Live(content)
    blocks = []
    lags = []
    for block in stream_audio(pipe, block_seconds=0.1, **options):
        lags.append(12 * pipe.tell() / len(content) - sum(map(len, blocks)) / RATE)
        blocks.append(block)
    assert max(map(len, blocks)) == 1600
    return np.concatenate(blocks), max(lags)


def pcm(samples):
    return (samples * 32768).astype("<i2")


@pytest.mark.parametrize(
    ("name", "codec"),
    [(f"a.{kind}", None) for kind in ("wav", "ogg", "webm", "mp3", "aac", "ts", "flac", "aiff")]
    + [("a.wav", "pcm_s24le"), ("a.wav", "pcm_f32le")],
)
def test_short_blocks_follow_a_pipe_closely(tmp_path, speech, name, codec):
    options = {"page_duration": "100000"} if name == "a.ogg" else None
    content = record(tmp_path / name, speech, codec=codec, options=options).read_bytes()
    samples, lag = follow(content)
    assert np.array_equal(samples, load_audio(Pipe(content)))
    assert lag < {"a.flac": 1.5, "a.mp3": 0.8, "a.aiff": 0.6}.get(name, 0.4)


@pytest.mark.parametrize("rate", [8000, 16000, 48000])
def test_raw_samples_follow_a_pipe_closely(speech, log, rate):
    sent = pcm(np.resize(speech, 12 * rate))
    samples, lag = follow(sent.tobytes(), raw=True, sample_rate=rate)
    assert np.abs(samples - load_audio(sent, sample_rate=rate)).max() <= 1e-6
    assert lag < 0.4
    assert not log.text


@broken_before("av", "18", "its FFmpeg drops a last packet that ends in half a sample, which is reported as lost")
def test_raw_samples_come_from_files_too_and_a_header_overrules_their_rate(tmp_path, speech):
    (tmp_path / "a.pcm").write_bytes(pcm(speech).tobytes() + b"\1")  # Stopped in the middle of a sample.
    for path, rate in ((tmp_path / "a.pcm", RATE), (record(tmp_path / "a.wav", speech), 44100)):
        for source in sources(path):
            blocks = stream_audio(source, raw=True, sample_rate=rate, offset=3)
            assert np.array_equal(np.concatenate(list(blocks)), speech[3 * RATE :])
    with pytest.raises(OptionError, match="sample_rate"):
        next(stream_audio(tmp_path / "a.pcm", raw=True, sample_rate=0))


def test_an_empty_pipe_is_called_empty():
    with pytest.raises(AudioError, match="is empty"):
        load_audio(Pipe())


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.ogg"])
@pytest.mark.parametrize("share", [0.02, 0.8])
def test_ctrl_c_during_a_read_is_not_taken_for_the_end(tmp_path, speech, name, share):
    content = record(tmp_path / name, speech).read_bytes()

    class Interrupted(Live):
        def read1(self, size):
            if self.tell() > share * len(content):
                raise KeyboardInterrupt
            return super().read1(size)

    with pytest.raises(KeyboardInterrupt):
        load_audio(Interrupted(content))


@pytest.mark.parametrize("buffering", [0, io.DEFAULT_BUFFER_SIZE])
def test_a_pause_in_a_non_blocking_pipe_is_not_its_end(tmp_path, speech, buffering):
    path = record(tmp_path / "a.wav", speech)
    script = 'head -c 9000 "$0"; sleep 0.2; tail -c +9001 "$0"'
    with subprocess.Popen(["sh", "-c", script, path], stdout=subprocess.PIPE) as writer:
        os.set_blocking(writer.stdout.fileno(), False)
        with open(writer.stdout.fileno(), "rb", buffering, closefd=False) as pipe:
            assert np.array_equal(load_audio(pipe), speech)


def test_python_exits_cleanly_while_a_thread_waits_for_standard_input(tmp_path, speech):
    code = """if True:
        import sys, threading, time
        from shardwright.speech.audio import stream_audio
        blocks = stream_audio(sys.stdin.buffer, block_seconds=0.1)
        next(blocks)
        threading.Thread(target=list, args=(blocks,), daemon=True).start()
        time.sleep(0.5)
        sys.exit(130)
    """
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE) as reader:
        reader.stdin.write(record(tmp_path / "a.wav", speech).read_bytes()[:30000])
        reader.stdin.flush()
        assert reader.wait(120) == 130


@pytest.mark.parametrize("flows", [True, False], ids=["in a read", "waiting"])
def test_python_ends_our_reader_of_standard_input_before_it_exits(tmp_path, speech, flows):
    code = """if True:
        import atexit, sys, threading
        atexit.register(lambda: print(threading.active_count()))  # It runs after ours.
        from shardwright.speech.audio import stream_audio
        from shardwright.speech.audio.read_ahead import ReadAhead
        reader = ReadAhead(stream_audio(sys.stdin.buffer, block_seconds=0.1), 10**6, lambda: None)
        while reader.take() is None:
            pass
        sys.exit(130)
    """
    record(tmp_path / "a.flac", speech)
    feed = 'while cat "$0"; do :; done' if flows else 'head -c 50000 "$0"; read _'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", feed, tmp_path / "a.flac"], **pipes) as writer:
        done = subprocess.run([sys.executable, "-c", code], stdin=writer.stdout, capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (130, b"1\n")
