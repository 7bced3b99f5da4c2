import itertools
import threading

import pytest

from shardwright import AudioError
from shardwright.speech.audio.read_ahead import ReadAhead

PATIENCE = 120  # Seconds after which a wait for the thread counts as a hang.


def reading(items):
    """A reader of depth 3, and a function that waits for its next item and takes it."""
    ready = threading.Semaphore(0)
    reader = ReadAhead(items, 3, ready.release)

    def take():
        assert ready.acquire(timeout=PATIENCE)
        return reader.take()

    return reader, take


def test_reading_ahead_is_bounded_and_stops_when_closed():
    made, full, closed = [], threading.Event(), threading.Event()

    def items():
        try:
            for item in itertools.count():
                made.append(item)
                if item == 4:
                    full.set()
                yield item
        finally:
            closed.set()

    reader, take = reading(items())
    assert take() == 0
    assert full.wait(PATIENCE)
    reader.close()
    assert closed.wait(PATIENCE)
    assert made == [0, 1, 2, 3, 4]


def test_an_error_comes_after_what_was_read_before_it():
    def items():
        yield 1
        raise AudioError("damaged")

    _, take = reading(items())
    assert take() == 1
    with pytest.raises(AudioError):
        take()


def test_a_source_that_has_nothing_yet_is_not_waited_for_nor_taken_for_ended():
    flowing = threading.Event()

    def items():
        flowing.wait(PATIENCE)
        yield 1

    reader, take = reading(items())
    assert reader.take() is None
    assert not reader.exhausted
    flowing.set()
    assert take() == 1
    assert not reader.exhausted
    assert take() is None
    assert reader.exhausted
