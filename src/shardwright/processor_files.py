"""The names of the files in which a tokenizer or a processor is saved."""

# Whisper's.
TOKENIZER = "tokenizer.json"
TOKENIZER_FILES = (
    TOKENIZER,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)
NORMALIZER = "normalizer.json"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

_OF_OTHER_MODELS = ("tokenizer.model", "spiece.model", "vocab.txt", "video_preprocessor_config.json")
ALL = (*TOKENIZER_FILES, NORMALIZER, *PROCESSOR_FILES, *_OF_OTHER_MODELS, "chat_template.jinja", "chat_template.json")
