import dataclasses

from shardwright.engine.keywords import RuntimeKeywords, TranscribeKeywords
from shardwright.engine.options import TranscribeOptions
from shardwright.engine.runtime import RuntimeOptions


def test_every_option_is_a_typed_keyword():
    for keywords, options in ((TranscribeKeywords, TranscribeOptions), (RuntimeKeywords, RuntimeOptions)):
        assert set(keywords.__annotations__) == {field.name for field in dataclasses.fields(options)}
