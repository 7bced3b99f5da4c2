import numpy as np
import pytest

from shardwright import Segment, Word
from shardwright.faster_whisper.splice import Splice

# The joint is at 2.0003 s, which the engine's times can only come near.
SPLICE = Splice(np.zeros(20 * 16000), [{"start": 16000, "end": 48005}, {"start": 160000, "end": 192000}])


def restored(start, end, words=None):
    measures = dict.fromkeys(("temperature", "avg_logprob", "compression_ratio", "no_speech_prob"), 0.0)
    return SPLICE.restore(Segment(id=0, seek=200, start=start, end=end, text="a", tokens=(), words=words, **measures))


@pytest.mark.parametrize(
    ("times", "expected"),
    [((0, 2.001), (1, 3)), ((2.0, 4.0), (10, 12)), ((1, 3), (2, 11)), ((2.0, 2.0), (10, 10))],
)
def test_a_segment_that_touches_a_joint_does_not_take_in_the_pause(times, expected):
    segment = restored(*times)
    assert (segment.start, segment.end, segment.seek) == (*expected, 1000)


def test_a_word_across_a_joint_stays_on_the_side_of_its_middle():
    words = [Word(word="a", start=start, end=end, probability=1) for start, end in ((1.5, 1.9), (1.9, 2.5))]
    segment = restored(1.5, 2.5, words)
    assert [(word.start, word.end) for word in segment.words] == [(2.5, 2.9), (10, 10.5)]
    assert (segment.start, segment.end) == (2.5, 10.5)
