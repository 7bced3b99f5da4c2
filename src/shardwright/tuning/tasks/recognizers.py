"""From the settings of a run on a recogniser other than Whisper to its task, or to the reason why it has none."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from torch import nn

from shardwright.errors import ModelError, OptionError
from shardwright.parallel.api.planning import Planner
from shardwright.parallel.layout import Layout
from shardwright.parallel.miniature.shrink import configs_in
from shardwright.parallel.policy import Loss
from shardwright.parallel.rewrite.skeleton import build_skeleton
from shardwright.parallel.rewrite.structure import find_structure
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.stock.loading import Kind, explained, load_processor, recogniser_class
from shardwright.store import hub, model_folder
from shardwright.tuning.data.augment import Augmentation
from shardwright.tuning.data.clips import Clip
from shardwright.tuning.settings import Settings
from shardwright.tuning.tasks.adapters import base_of
from shardwright.tuning.tasks.alphabet import Alphabet, new_tokenizer
from shardwright.tuning.tasks.recognition import Ctc, EncoderDecoder, Framing, Recognition, Transducer
from shardwright.tuning.tasks.stock_frontend import StockFrontend
from shardwright.tuning.tasks.task import IGNORED, Trainable

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_OF_WHISPER = "task timestamps borrow_language window"
_LETTERS_LEARNING_RATE = 1e-4
_OTHERS = "Tune Whisper, a CTC model such as granite, a transducer such as parakeet, or Moonshine."


def recognition(
    config: PreTrainedConfig, folder: Path, clips: Sequence[Clip], augmentation: Augmentation, settings: Settings
) -> tuple[Recognition, Trainable]:
    """The task of the model in `folder`, and what trains in it. `config` becomes that of the tuned model."""
    name = settings.model
    settings.refuse(_OF_WHISPER, f"is for Whisper, and {name} is a {config.model_type} model. Leave it out.")
    own = folder
    if base := base_of(name):  # transformers needs a config beside a processor, and an adapter changes only letters.
        folder = hub.find_folder(base)
    with explained(name):
        model_class, kind = _class_of(config, folder, name)
        if kind == "generative" and not config.is_encoder_decoder:
            raise _untunable(config, name, "it is a language model that reads the sound in its prompt")
        is_new = kind == "ctc" and not set(config.architectures or ()) <= {model_class.__name__}
        if kind != "ctc":
            tokenizer = load_processor(folder, name, kind).tokenizer
        else:
            tokenizer = new_tokenizer() if is_new else transformers.AutoTokenizer.from_pretrained(own, config=config)
        frontend = StockFrontend(config, folder, augmentation, settings.spec_augment, name, kind)
        frontend.inputs(np.zeros(1, np.float32), "en" if frontend.needs_language else None)
    vars(config).pop("gradient_checkpointing", None)  # Old configs switch it on, and that is for --recompute to do.
    _settle_chance(config, folder, settings.dropout)
    size = len(tokenizer) if is_new else config.get_text_config(decoder=True).vocab_size
    alphabet = Alphabet(tokenizer, size, settings.drop_punctuation, may_grow=kind == "ctc")
    alphabet.learn(clip.reference(None) for clip in clips)
    if base and alphabet.added:
        raise ModelError(f"{name} is an adapter, which cannot gain letters. Give the model with it merged in.")
    if alphabet.of_letters:
        # Tuned models often keep the config of their base, so the tokenizer knows the blank better.
        config.update({"vocab_size": alphabet.size, "pad_token_id": tokenizer.pad_token_id})
    skeleton = build_skeleton(config, model_class)
    loss = _loss_of(skeleton, kind, name)
    head = ("lm_head",) if is_new or alphabet.added else ()
    parts = (model_class.__name__, head, frontend, alphabet, settings)
    task: Recognition
    if kind == "ctc":
        # In transformers 5.0 Parakeet's loss takes only the blank for padding, and wav2vec2's only -100.
        blank = getattr(config, "blank_token_id", config.pad_token_id)
        no_label = blank if hasattr(skeleton, "ctc_head") else IGNORED
        task = Ctc(*parts, _shortest_inputs(skeleton, frontend), blank, no_label)
    elif kind == "transducer":
        task = Transducer(*parts)
    else:
        task = EncoderDecoder(*parts, _framing(config, folder, name, tokenizer, loss))
    if alphabet.of_letters:
        task.learning_rate = _LETTERS_LEARNING_RATE
    return task, _trainable(skeleton, settings)


def _untunable(config: PreTrainedConfig, name: str, reason: str) -> ModelError:
    return ModelError(f"{name} can transcribe, but its type, {config.model_type}, cannot be tuned: {reason}. {_OTHERS}")


def _class_of(config: PreTrainedConfig, folder: Path, name: str) -> tuple[Any, Kind]:
    """An encoder of wav2vec2's kind may come without a head that writes text."""
    if type(config) in transformers.MODEL_FOR_CTC_MAPPING and hasattr(config, "mask_time_prob"):
        return transformers.MODEL_FOR_CTC_MAPPING[type(config)], "ctc"
    return recogniser_class(folder, name)


def _settle_chance(config: PreTrainedConfig, folder: Path, dropout: float | None) -> None:
    """Set the dropout, and switch off LayerDrop and the model's own SpecAugment.

    That differs under each layout, fails on short clips, and hides most of a single word. Parakeet's config asks for
    LayerDrop, which its weights do not survive.
    """
    for each in configs_in(config):
        fields = vars(each)
        if "mask_time_prob" in fields:
            each.apply_spec_augment = False
            has_weights = model_folder.first_with([folder], model_folder.CHECKPOINT_FILES)
            if has_weights and not any("masked_spec" in key for key in model_folder.checkpoint_tensors(folder).shapes):
                each.update({"mask_time_prob": 0.0, "mask_feature_prob": 0.0})
        rates = [key for key, value in fields.items() if "drop" in key and type(value) is float]
        each.update({key: 0.0 for key in rates if key.endswith("layerdrop")})
        if dropout is not None:
            each.update({key: dropout if _is_usual_dropout(key) else min(fields[key], dropout) for key in rates})


def _is_usual_dropout(name: str) -> bool:
    return name.endswith(("dropout", "dropout_prob"))


def _loss_of(skeleton: PreTrainedModel, kind: Kind, name: str) -> Loss:
    config = skeleton.config
    if kind == "transducer" and not hasattr(config, "durations"):
        raise _untunable(config, name, "it is a transducer without durations, and only TDT's loss can be split")
    loss = find_structure(skeleton, Planner(skeleton, None, Layout()).policy(Layout())).loss
    if loss is None:
        raise _untunable(config, name, f"transformers {transformers.__version__} has no loss for it that we can use")
    return loss


def _shortest_inputs(skeleton: PreTrainedModel, frontend: StockFrontend) -> list[int]:
    """The length of the shortest input for each number of frames, as the model's loss counts them."""
    names = ("_get_feat_extract_output_lengths", "_get_subsampling_output_length")
    counters = [getattr(module, name) for module in skeleton.modules() for name in names if hasattr(module, name)]
    if not counters:
        raise _untunable(skeleton.config, frontend.name, "it does not tell how many frames a sound gives")
    frames = counters[0](torch.arange(frontend.length(round(frontend.window * SAMPLE_RATE)) + 1)).long()
    return torch.searchsorted(frames, torch.arange(1, int(frames[-1]) + 1)).tolist()


def _framing(config: PreTrainedConfig, folder: Path, name: str, tokenizer: Any, loss: Loss) -> Framing:
    generation = transformers.GenerationConfig.from_model_config(config)
    if (folder / model_folder.GENERATION).exists():
        generation = transformers.GenerationConfig.from_pretrained(folder)
    if hasattr(generation, "text_decoder_lang_to_code_id"):
        raise _untunable(config, name, "it is a translator, whose `generate` makes its own prompt")
    start = generation.bos_token_id if generation.decoder_start_token_id is None else generation.decoder_start_token_id
    if start is None or generation.eos_token_id is None:
        raise ModelError(f"The generation config of {name} must name the tokens that start and end a text.")
    ends = sorted(np.atleast_1d(generation.eos_token_id).tolist(), key=lambda token: token != tokenizer.eos_token_id)
    forced = [] if generation.forced_bos_token_id is None else [generation.forced_bos_token_id]
    text = config.get_text_config(decoder=True)
    sizes = (getattr(text, f"max_{key}", None) for key in ("target_positions", "text_positions", "position_embeddings"))
    return Framing(start, forced, ends, next(filter(None, sizes), math.inf), loss.terms[0].shift)


def _trainable(skeleton: PreTrainedModel, settings: Settings) -> Trainable:
    """LoRA adapts the linears of every layer. The convolutions that read a waveform stay, as is usual."""
    frozen = "*.feature_extractor.*" if hasattr(skeleton, "freeze_feature_encoder") else None
    if settings.freeze_encoder:
        frozen = f"*{skeleton.base_model_prefix}.*" if hasattr(skeleton, "freeze_base_model") else "*encoder.*"

    def is_frozen(path: str) -> bool:
        return frozen is not None and fnmatchcase(path, frozen)

    linears = [path for path, module in skeleton.named_modules() if isinstance(module, nn.Linear)]
    in_layers = [path for path in linears if re.search(r"\.layers?\.\d+\.", path) and not is_frozen(path)]
    left = in_layers if settings.lora else [path for path, _ in skeleton.named_parameters() if not is_frozen(path)]
    if not left:
        how = " with --lora" if settings.lora else ""
        raise OptionError(f"--freeze-encoder{how} leaves nothing of {settings.model} to train. Leave it out.")
    patterns = dict.fromkeys(re.sub(r"(?<=\.)\d+", r"\\d+", re.escape(path)) for path in in_layers)
    return Trainable(frozen if any(is_frozen(p) for p, _ in skeleton.named_parameters()) else None, "|".join(patterns))
