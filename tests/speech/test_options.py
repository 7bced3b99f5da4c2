import dataclasses

from shardwright.speech.options import RuntimeKeywords, TranscribeKeywords, TranscribeOptions
from shardwright.speech.whisper.model import RuntimeOptions


def test_every_option_is_a_typed_keyword():
    for keywords, options in ((TranscribeKeywords, TranscribeOptions), (RuntimeKeywords, RuntimeOptions)):
        assert set(keywords.__annotations__) == {field.name for field in dataclasses.fields(options)}
