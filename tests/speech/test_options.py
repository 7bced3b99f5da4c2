import dataclasses

from shardwright.speech.options import RuntimeKeywords, TranscribeKeywords, TranscribeOptions
from shardwright.speech.whisper.model import RuntimeOptions


def test_every_option_is_a_typed_keyword():
    for keywords, options in ((TranscribeKeywords, TranscribeOptions), (RuntimeKeywords, RuntimeOptions)):
        assert set(keywords.__annotations__) == {field.name for field in dataclasses.fields(options)}


def test_every_keyword_of_the_first_release_is_still_taken():
    released = """
        task initial_prompt beam_size patience length_penalty temperature best_of seed max_new_tokens check_every
        suppress_tokens suppress_blank repetition_penalty no_repeat_ngram_size timestamps max_initial_timestamp mode
        word_timestamps carry_initial_prompt condition_on_previous_text compression_ratio_threshold logprob_threshold
        no_speech_threshold energy_gate clip_timestamps device encoder_device dtype quantize quantize_scope group_size
        compile cuda_graphs tp attention_slice vocabulary_slice trust_compiled
    """
    assert set(released.split()) <= {*TranscribeKeywords.__annotations__, *RuntimeKeywords.__annotations__}
