"""Reading a stock model and its processor, and saying why one cannot be used."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers.models.auto import modeling_auto

from shardwright.errors import ModelError, ShardwrightError
from shardwright.speech.devices import require_room_for
from shardwright.speech.options import RuntimeOptions
from shardwright.store import model_folder

Kind = Literal["ctc", "transducer", "generative"]

# transformers' tables of models, of which older releases lack some.
_TABLES: dict[str, Kind] = {
    "MODEL_FOR_CTC_MAPPING_NAMES": "ctc",
    "MODEL_FOR_TDT_MAPPING_NAMES": "transducer",
    "MODEL_FOR_RNNT_MAPPING_NAMES": "transducer",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES": "generative",
}
_MAKE_SOUND_OR_NOTES = frozenset({"dia", "pop2piano", "vibevoice"})  # They stand in the last table too.
_FOR_TRAINING = ("masked_spec_embed", "num_batches_tracked")
_EXAMPLES = "Give a speech recogniser, such as parakeet or openai/whisper-base."


def recogniser_class(folder: Path, name: str) -> tuple[Any, Kind]:
    """The class that transcribes with the model in `folder`, and its kind."""
    config = model_folder.read_json(folder / model_folder.CONFIG)
    model_type = config["model_type"]
    if "auto_map" in config and (model_type not in transformers.CONFIG_MAPPING or not _has_its_class(config)):
        raise ModelError(f"{name} needs code from its own repository, which is never run. Use a port to transformers.")
    if model_type not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"{name} is a {model_type!r} model, which transformers {transformers.__version__} does not have. "
            "A newer one may: pip install -U transformers."
        )
    class_name, kind = _listed(model_type)
    saved_as = config.get("architectures") or []
    if class_name is None or not transcribes(model_type):
        raise ModelError(f"{name} is a {model_type!r} model, which does not transcribe speech. {_EXAMPLES}")
    if kind == "ctc" and saved_as and _has_its_class(config) and class_name not in saved_as:
        raise ModelError(f"{name} is a {saved_as[0]}, which has no head that writes text. {_EXAMPLES}")
    return getattr(transformers, class_name), kind


def transcribes(model_type: str) -> bool:
    """Whether transformers has a speech recogniser of this type, which it must know."""
    return _listed(model_type)[0] is not None and model_type not in _MAKE_SOUND_OR_NOTES


def _has_its_class(config: dict[str, Any]) -> bool:
    return all(hasattr(transformers, name) for name in config.get("architectures") or [])


def _listed(model_type: str) -> tuple[str | None, Kind]:
    for table, kind in _TABLES.items():
        if class_name := getattr(modeling_auto, table, {}).get(model_type):
            return class_name, kind
    processor = transformers.PROCESSOR_MAPPING.get(transformers.CONFIG_MAPPING[model_type], None)
    if hasattr(processor, "apply_transcription_request"):
        return modeling_auto.MODEL_FOR_PRETRAINING_MAPPING_NAMES.get(model_type), "generative"
    return None, "generative"


def load_processor(folder: Path, name: str, kind: Kind) -> Any:
    """The model's processor. For CTC it is made of its two parts, as a saved one may want a language model too."""
    if not model_folder.first_with([folder], model_folder.PROCESSOR_FILES):
        raise ModelError(f"{name} has no {' nor '.join(model_folder.PROCESSOR_FILES)}. Save its processor beside it.")
    if kind != "ctc":
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
    return _Parts(extractor, transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False))


class _Parts:
    def __init__(self, feature_extractor: Any, tokenizer: Any) -> None:
        self.feature_extractor = feature_extractor
        self.tokenizer = tokenizer

    def __call__(self, audio: Any, **keywords: object) -> Any:
        return self.feature_extractor(audio, **keywords)


def load_model(model_class: Any, folder: Path, name: str, options: RuntimeOptions) -> Any:
    """The stock model on the host, in its checkpoint's own type, so that its weights are mapped and not yet read."""
    require_room_for(model_folder.checkpoint_tensors(folder).shapes.values(), options)
    model, report = model_class.from_pretrained(
        folder, dtype="auto", output_loading_info=True, ignore_mismatched_sizes=True
    )
    if misfits := [key for key, *_ in report["mismatched_keys"]]:
        raise ModelError(f"{name} has weights of other sizes than its config asks for: {_some(misfits)}.")
    if missing := [key for key in report["missing_keys"] if not key.endswith(_FOR_TRAINING)]:
        raise ModelError(f"{name} lacks weights that a {model_class.__name__} needs: {_some(missing)}.")
    own = set(map(_unnumbered, model.state_dict()))
    if surplus := [key for key in report["unexpected_keys"] if _unnumbered(key) in own]:
        raise ModelError(f"{name} has more layers than its config counts, so {_some(surplus)} would not be used.")
    return model.eval().requires_grad_(False)


def _unnumbered(key: str) -> str:
    return re.sub(r"\.\d+\.", ".", key)


def _some(keys: Collection[str]) -> str:
    first, *others = sorted(keys)
    return f"{first} and {len(others)} more" if others else first


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Around loading. transformers says nothing, and its errors become ones that a user can act on."""
    with contextlib.ExitStack() as stack:
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        if transformers.logging.is_progress_bar_enabled():
            stack.callback(transformers.logging.enable_progress_bar)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            yield
        except (ShardwrightError, MemoryError, torch.OutOfMemoryError):
            raise
        except ImportError as error:
            raise ModelError(f"{name} needs a library that is not installed. {_brief(error)}") from error
        except Exception as error:  # The errors of transformers and of the models share no base.
            raise ModelError(f"{name} cannot be run for transcription: {_brief(error)}") from error


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
