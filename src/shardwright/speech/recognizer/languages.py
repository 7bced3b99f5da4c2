"""The languages of a model, and the one that a call is to have."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from shardwright.errors import OptionError
from shardwright.speech.recognizer.protocol import Network
from shardwright.speech.text.languages import language_code
from shardwright.store.model_folder import CARD


def known_languages(folder: Path) -> frozenset[str] | None:
    """The codes of the languages in the front matter of a model's card, or None if it does not say."""
    from huggingface_hub.repocard import metadata_load
    from yaml import YAMLError

    try:
        listed = (metadata_load(folder / CARD) or {}).get("language")
    except (OSError, ValueError, YAMLError):  # A model runs as well with no card, or a broken one.
        return None
    # YAML reads Norwegian's code as False.
    names = ["no" if name is False else str(name) for name in (listed if isinstance(listed, list) else [listed])]
    codes = {code for name in names if (code := _code(name))}
    return None if not codes or (len(codes) == 1 and "multilingual" in names) else frozenset(codes)


def _code(name: str) -> str | None:
    """The code for a language's name or code. One that is not in our table stands for itself."""
    with contextlib.suppress(OptionError):
        return language_code(name)
    found = re.fullmatch(r"([a-z]{2,3})([-_]\w+)*", name.strip().lower())
    return found[1] if found else None


def choose_language(network: Network, given: str | None) -> str | None:
    """The code of the `given` language, or of the network's only one. Refuses one that it lacks."""
    known = network.languages
    listed = ", ".join(sorted(known or ()))
    if given in (None, "auto"):
        if known is not None and len(known) == 1:
            return listed
        if network.needs_language:
            choices = f": {listed}" if known else ""
            raise OptionError(f"{network.name} cannot detect a language. Name one with language{choices}.")
        return None
    code = _code(str(given)) or language_code(str(given), known or ())
    if known is not None and code not in known:
        raise OptionError(f"{network.name} does not have the language {given!r}. It has {listed}.")
    return code
