import threading

import pytest

from shardwright.speech.engine.background import Background
from tests.speech.whisper.requests import PATIENCE


def test_polling_neither_waits_for_the_work_nor_starts_more():
    woken, release = threading.Event(), threading.Event()
    background = Background(woken.set)
    assert background.poll(lambda: [release.wait(PATIENCE)]) == []
    assert background.poll(lambda: pytest.fail("It ran beside the first.")) == []
    release.set()
    assert woken.wait(PATIENCE)
    assert background.poll(list) == [True]


def test_news_that_came_during_fruitless_work_is_not_lost():
    woken, release = threading.Event(), threading.Event()
    background = Background(woken.set)
    background.poll(lambda: [] if release.wait(PATIENCE) else [0])
    background.poll(list)
    release.set()
    assert woken.wait(PATIENCE)


def test_an_error_reaches_the_next_poll():
    woken = threading.Event()
    background = Background(woken.set)
    background.poll(lambda: [1 / 0])
    assert woken.wait(PATIENCE)
    with pytest.raises(ZeroDivisionError):
        background.poll(list)
