"""The short names of models."""

from __future__ import annotations

from pathlib import Path

DEFAULT_MODEL = "openai/whisper-large-v3-turbo"


_WHISPERS = {
    **{size + suffix: size + suffix for size in ("tiny", "base", "small", "medium") for suffix in ("", ".en")},
    **{name: name for name in ("large-v2", "large-v3", "large-v3-turbo")},
    **{"large-v1": "large", "large": "large-v3", "turbo": "large-v3-turbo"},
}
_SHORT_NAMES = {
    **{short: f"openai/whisper-{name}" for short, name in _WHISPERS.items()},
    "parakeet": "nvidia/parakeet-tdt-0.6b-v3",
    "granite": "ibm-granite/granite-speech-5.0-470m-turboctc",
}


def full_model_name(name: str | Path) -> str | Path:
    """The hub name for a short name, such as "small" or "parakeet", unless a model's folder has that name."""
    if isinstance(name, str) and name in _SHORT_NAMES and not Path(name, "config.json").exists():
        return _SHORT_NAMES[name]
    return name
