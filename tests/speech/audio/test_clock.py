import io
import re

import av
import numpy as np
import pytest

from shardwright import AudioError
from shardwright.speech.audio import audio_seconds, load_audio, stream_audio, stream_channels

from .media import RATE, record, seconds, sources, spoil, time_of

FASTSTART = {"movflags": "faststart"}


def garbage(size):
    return np.random.default_rng(0).bytes(size)


def assert_slices_and_length_agree(path, whole, offsets):
    assert audio_seconds(path) == pytest.approx(len(whole) / RATE, abs=0.1)
    for offset in offsets:
        part = load_audio(path, offset=offset, duration=1.5, allow_damage=True)
        expected = seconds(whole, offset, offset + 1.5)
        assert len(part) == len(expected)
        if expected.any():
            assert time_of(part, whole) == pytest.approx(offset, abs=0.002)
        else:
            assert not part.any()


@pytest.mark.parametrize(("name", "picture"), [("a.mp4", 0), ("a.mkv", 0), ("a.webm", 0), ("a.ts", 0), ("a.ts", 7000)])
def test_sound_that_starts_after_the_picture_starts_late(tmp_path, speech, log, name, picture):
    options = FASTSTART if name == "a.mp4" else None
    path = record(tmp_path / name, speech[: 6 * RATE], lambda _: picture + 5, picture=picture, options=options)
    for source in sources(path):
        whole = load_audio(source)
        assert time_of(seconds(speech, 1, 3), whole) == pytest.approx(6, abs=0.07)
    assert_slices_and_length_agree(path, whole, [1, 3, 4.5, 8])
    assert not log.text


@pytest.mark.parametrize(
    ("name", "start", "shown"),
    [("a.m4a", 5, 5), ("a.webm", 5, 5), ("a.webm", 9000, 0), ("a.ts", 5, 0), ("a.ogg", 5, 0)],
)
def test_a_lead_in_is_kept_and_a_broadcasts_clock_is_not(tmp_path, speech, log, name, start, shown):
    path = record(tmp_path / name, speech[: 6 * RATE], lambda _: start)
    whole = load_audio(path)
    assert time_of(seconds(speech, 1, 3), whole) == pytest.approx(shown + 1, abs=0.07)
    assert_slices_and_length_agree(path, whole, [shown + 3])
    assert not log.text


@pytest.mark.parametrize("name", ["a.m4a", "a.mkv", "a.webm", "a.ts", "a.ogg"])
def test_a_gap_between_packets_keeps_its_length(tmp_path, speech, log, name):
    path = record(tmp_path / name, speech, lambda time: 10 * (time > 5), options=FASTSTART if "m4a" in name else None)
    for source in sources(path):
        whole = load_audio(source)
        assert time_of(seconds(speech, 1, 3), whole) == pytest.approx(1, abs=0.07)
        assert time_of(seconds(speech, 8, 10), whole) == pytest.approx(18, abs=0.07)
    assert log.text.count("has no sound for 10.00 s") == len(log.records) == 3
    assert_slices_and_length_agree(path, whole, [3, 9, 14.5, 19])


def test_small_gaps_do_not_add_up_to_early_times(tmp_path, speech):
    path = record(tmp_path / "a.webm", speech, lambda time: 0.06 * max(int(time * 2), 0))
    whole = load_audio(path)
    assert time_of(seconds(speech, 10.05, 10.45), whole) == pytest.approx(11.25, abs=0.2)
    assert audio_seconds(path) == pytest.approx(len(whole) / RATE, abs=0.01)
    assert np.array_equal(load_audio(path, offset=9, duration=1), seconds(whole, 9, 10))


def test_jitter_and_a_stray_timestamp_change_no_sample(tmp_path, speech, log):
    expected = load_audio(record(tmp_path / "a.mkv", speech))
    jitter = record(tmp_path / "b.mkv", speech, lambda time: 0.06 * abs(np.sin(float(time) * 9)) * (time > 0))
    assert np.array_equal(load_audio(jitter), expected)
    content = bytearray((tmp_path / "a.mkv").read_bytes())
    with av.open(str(tmp_path / "a.mkv")) as container:
        block = [packet.pos for packet in container.demux()][40]
    content[block + 1 : block + 3] = (30000).to_bytes(2, "big")  # The block's time within its cluster, in ms.
    with av.open(io.BytesIO(content)) as container:
        assert max(packet.pts or 0 for packet in container.demux()) > 20000
    assert np.array_equal(load_audio(io.BytesIO(content)), expected)
    assert not log.text


@pytest.mark.parametrize("name", ["a.mkv", "a.ts", "a.m4a"])
def test_a_wild_timestamp_makes_no_hours_of_silence(tmp_path, speech, log, name):
    path = record(tmp_path / name, speech, lambda time: 36000 * (time > 5))
    whole = load_audio(path)
    assert len(whole) / RATE == pytest.approx(12, abs=0.2)
    assert "jump by 36,000 s" in log.text
    assert_slices_and_length_agree(path, whole, [8])


def test_many_long_gaps_make_no_hours_of_silence(tmp_path, speech, log):
    path = record(tmp_path / "a.mkv", speech, lambda time: 1000 * max(int(time), 0))
    assert sum(map(len, stream_audio(path))) / RATE == pytest.approx(1012, abs=0.2)
    assert "too long to keep" in log.text


@pytest.mark.parametrize("name", ["a.ts", "a.ogg", "a.mp3", "a.aac", "a.flac", "a.wav", "a.aiff", "a.webm"])
def test_joined_files_follow_one_another(tmp_path, speech, log, name):
    path = tmp_path / name
    path.write_bytes(b"".join(record(path, half).read_bytes() for half in np.split(speech, 2)))
    for source in sources(path):
        whole = load_audio(source)
        assert time_of(seconds(speech, 8, 10), whole) == pytest.approx(8, abs=0.3)
        assert len(whole) / RATE == pytest.approx(12, abs=0.3)
    assert not log.text
    assert_slices_and_length_agree(path, whole, [3, 9])


def test_a_chained_ogg_file_may_change_its_channels(tmp_path, speech, log):
    path = tmp_path / "a.ogg"
    first, second, third = np.split(speech, 3)
    links = [(first, "mono"), (np.stack([second, second]), "stereo"), (third, "mono")]
    path.write_bytes(b"".join(record(path, samples, layout=layout).read_bytes() for samples, layout in links))
    for source in sources(path):
        whole = load_audio(source)
        assert [time_of(part, whole) for part in (first, second, third)] == pytest.approx([0, 4, 8], abs=0.02)
    assert not log.text
    assert_slices_and_length_agree(path, whole, [3, 9])


def test_a_container_that_cannot_be_read_to_its_end_is_refused(tmp_path, speech, log):
    content = record(tmp_path / "a.ogg", speech).read_bytes()
    content = content[: len(content) // 2] + garbage(200_000)
    with pytest.raises(AudioError, match=r"cannot be read past [56]\.\d s.*allow_damage"):
        load_audio(io.BytesIO(content))
    left = load_audio(io.BytesIO(content), allow_damage=True)
    assert np.array_equal(seconds(left, 0, 4.9), load_audio(tmp_path / "a.ogg", duration=4.9))
    assert "cannot be read past" in log.text


@pytest.mark.parametrize("fill", [bytes, garbage])
@pytest.mark.parametrize("name", ["a.mp3", "a.aac", "a.ac3", "a.m4a", "a.flac", "a.ogg", "a.ts", "a.webm"])
def test_damage_keeps_its_length_and_the_warning_gives_it(tmp_path, speech, log, name, fill):
    options = {"m4a": FASTSTART, "webm": {"cluster_time_limit": "500"}}.get(name[2:])
    path = record(tmp_path / name, speech, options=options)
    clean = load_audio(path)
    spoil(path, 0.4, 0.6, fill)
    for source in sources(path):
        with pytest.raises(AudioError, match=r"is damaged.*allow_damage"):
            load_audio(source)
    for source in sources(path):
        log.clear()
        whole = load_audio(source, allow_damage=True)
        # Bare AAC has a variable bit rate and no count of its frames, so its loss is an estimate.
        assert time_of(seconds(clean, 10, 12), whole) == pytest.approx(10, abs=0.2 if name == "a.aac" else 0.002)
        said = sum(map(float, re.findall(r"(\d+\.\d\d) s", log.text)))
        assert said == pytest.approx((np.sum(whole == 0) - np.sum(clean == 0)) / RATE, abs=0.15)
        assert said > 1.5
    assert_slices_and_length_agree(path, whole, [1, 10])


@pytest.mark.parametrize("name", ["a.flac", "a.m4a"])
def test_damage_to_the_first_frames_keeps_its_length(tmp_path, speech, log, name):
    path = record(tmp_path / name, speech)
    with av.open(str(path)) as container:
        start = next(container.demux()).pos / path.stat().st_size
    whole = load_audio(spoil(path, start + 1e-6, start + 0.2), allow_damage=True)
    assert time_of(seconds(speech, 8, 10), whole) == pytest.approx(8, abs=0.002)
    (message,) = log.messages
    said = re.search(r"(\d\.\d\d) s of it cannot be decoded, starting at 0.0 s", message)[1]
    assert -0.01 < np.flatnonzero(whole)[0] / RATE - float(said) < 1024 / RATE  # AAC fades in over its first frame.
    assert_slices_and_length_agree(path, whole, [1, 8])


def test_a_file_that_lost_under_a_second_of_its_end_is_read_with_a_warning(tmp_path, speech, log):
    content = record(tmp_path / "a.aiff", speech).read_bytes()
    assert np.array_equal(load_audio(io.BytesIO(content[:-RATE])), seconds(speech, 0, 11.5))
    assert "holds 11.5 s of its 12.0 s" in log.text


def test_the_loss_in_a_variable_rate_mp3_comes_from_its_count_of_frames(tmp_path, speech):
    quiet_then_loud = np.concatenate([np.zeros(6 * RATE, np.float32), speech])
    path = record(tmp_path / "a.mp3", quiet_then_loud, coding={"flags": "+qscale", "global_quality": "236"})
    whole = load_audio(spoil(path, 0.3, 0.6), allow_damage=True)
    assert time_of(seconds(speech, 10, 12), whole) == pytest.approx(16, abs=0.002)


def test_tags_between_and_after_mp3_frames_are_no_loss(tmp_path, speech, log):
    content = record(tmp_path / "a.mp3", speech).read_bytes()
    cover = b"ID3\x03\0\0\0\x04\0\0" + garbage(4 << 14)
    whole = load_audio(io.BytesIO(content + cover + content + b"APETAGEX" + bytes(9000)))
    assert len(whole) / RATE == pytest.approx(24, abs=0.3)
    assert not log.text


@pytest.mark.parametrize("name", ["a.m4a", "a.flac"])
def test_a_little_damage_is_a_warning_and_much_an_error_that_names_the_way_on(tmp_path, speech, log, name):
    path = record(tmp_path / name, speech)
    length = len(load_audio(path))
    assert len(load_audio(spoil(path, 0.4, 0.43))) == length
    assert f"{name} is damaged: 0." in log.text
    with pytest.raises(AudioError, match=r"is damaged: [23]\.\d\d s .*allow_damage"):
        load_audio(spoil(path, 0.4, 0.6))


def test_a_slice_is_told_only_of_its_own_damage(tmp_path, speech, log):
    path = spoil(record(tmp_path / "a.m4a", speech), 0.4, 0.6)
    assert len(load_audio(path, offset=2.5, duration=2)) == len(load_audio(path, offset=8, duration=2)) == 2 * RATE
    assert not log.text
    assert not load_audio(path, offset=5.5, duration=0.5).any()
    assert "0.50 s of it cannot be decoded" in log.text


@pytest.mark.parametrize("name", ["a.flac", "a.aiff", "a.m4a", "a.wav", "a.mp3", "a.mkv"])
def test_a_file_that_lost_its_end_is_not_taken_for_whole(tmp_path, speech, log, name):
    path = record(tmp_path / name, speech, options=FASTSTART if name == "a.m4a" else None)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    message = r"cut short: it holds [56]\.\d s of its 12\.\d s"
    for source in sources(path):
        log.clear()
        length = len(load_audio(source, allow_damage=True)) / RATE
        assert re.search(message, log.text)
        assert length == pytest.approx(audio_seconds(path), abs=0.3)
    for source in sources(path):
        with pytest.raises(AudioError, match=message + ".*allow_damage"):
            load_audio(source)


def test_the_awkward_recordings_have_their_true_lengths(real_speech):
    lengths = {
        "late-sound.mp4": 16,
        "clock-gap.mkv": 32,
        "second-track-default.mkv": 11,
        "damaged.mp3": 67.1,
        "damaged.m4a": 67.1,
        "stale-header.wav": 11,
    }
    for name, length in lengths.items():
        path = real_speech / "awkward" / name
        assert len(load_audio(path, allow_damage=True)) / RATE == pytest.approx(length, abs=0.1) == audio_seconds(path)


def test_on_notice_is_told_of_each_loss_with_its_times_and_nothing_is_logged(tmp_path, speech, log):
    path = spoil(spoil(record(tmp_path / "a.flac", speech), 0.2, 0.3), 0.7, 0.72)
    for read in (load_audio, stream_audio, stream_channels):
        notices = []
        list(read(path, allow_damage=True, on_notice=notices.append))
        assert [notice.kind for notice in notices] == ["lost", "lost"]
    whole = load_audio(path, allow_damage=True, on_notice=lambda _: None)
    for notice in notices:
        assert not seconds(whole, notice.start + 0.001, notice.end - 0.001).any()
    assert sum(notice.end - notice.start for notice in notices) > 1.2
    assert not log.text
