"""Samples of CTranslate2's format, from its own converter."""

from types import SimpleNamespace

from ctranslate2.converters import TransformersConverter

from tests.speech.whisper import toy

TOY_TOKENS = [*toy.ALPHABET, *(f"<|{name}|>" for name in toy.SPECIAL)]


def convert(model, folder, quantization=None, tokens=TOY_TOKENS):
    """Convert a live model whose vocabulary starts with `tokens`."""
    vocabulary = {token: index for index, token in enumerate(tokens)}
    converter = TransformersConverter(str(folder.with_name(f"{folder.name}-config")))
    model.config.save_pretrained(folder.with_name(f"{folder.name}-config"))
    converter.load_model = lambda *_, **__: model
    converter.load_tokenizer = lambda *_, **__: SimpleNamespace(get_vocab=lambda: vocabulary)
    converter.convert(str(folder), quantization=quantization)
    return folder
