"""From the settings of a run on texts to its model's config, its task and its rows."""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import transformers
from torch import nn
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from shardwright.common.processes import Group
from shardwright.errors import DataError, ModelError, OptionError
from shardwright.parallel.derive.regions import is_expert
from shardwright.parallel.miniature.shrink import configs_in
from shardwright.parallel.rewrite.skeleton import build_skeleton
from shardwright.parallel.rewrite.structure import without_numbers
from shardwright.tuning.data.checks import OnProgress, require_rows
from shardwright.tuning.data.columns import LAST_RESORTS
from shardwright.tuning.data.labels import ONE, SCORES, SEVERAL, LabelFormat, label_doubts, spelling_doubts
from shardwright.tuning.data.rows import Listing, Problem
from shardwright.tuning.data.texts import Kind, Text, read_texts
from shardwright.tuning.data.turns import exchange
from shardwright.tuning.settings import Settings
from shardwright.tuning.tasks.adapters import adapted_config, base_of
from shardwright.tuning.tasks.classification import name_classes
from shardwright.tuning.tasks.label_tasks import TASKS, LabelTask
from shardwright.tuning.tasks.packed import require_packable
from shardwright.tuning.tasks.pretrained import load_part
from shardwright.tuning.tasks.task import Dataset, Task, Trainable
from shardwright.tuning.tasks.text_tasks import NextTokens, TextToText
from shardwright.tuning.tasks.tokens import BLOCK, Tokens

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

logger = logging.getLogger(__name__)

_UNLIMITED = 8192  # Tokens in a row, for a model that has no limit of its own.
_CHUNK = 256
_OF_SPEECH = (
    "language borrow_language timestamps window spec_augment augment noise allow_empty_text drop_punctuation "
    "train_batch_norm task"
)


@dataclass(frozen=True)
class TextDataset(Dataset[Text]):
    """The rows of a run on texts of one `kind`."""

    kind: Kind

    def problems(self, rows: Sequence[Text], on_progress: OnProgress | None, world: Group) -> list[Problem]:
        problems = []
        for done, row in enumerate(ours := rows[world.rank :: world.size], 1):
            try:
                if row.kind != self.kind:
                    raise DataError(f"it has {row.kind}, and the first row has {self.kind}.")
                self.task.check(row)
            except DataError as error:
                problems.append(Problem(row.listed_in, row.row, str(error)))
            if on_progress and (done % _CHUNK == 0 or done == len(ours)):
                on_progress(min(done * world.size, len(rows)), len(rows))
        return [problem for found in world.all_gather_object(problems) for problem in found]

    def digest(self, sets: Sequence[Sequence[Text]], version: int) -> str:
        digest = hashlib.sha256()
        for rows in sets:
            for row in rows:
                digest.update(row.content.encode())
            digest.update(b"\n")
        return digest.hexdigest()

    def shared(self, held_out: Sequence[Text], training: Sequence[Text]) -> list[bool]:
        keys = list(map(_identity, held_out))
        found = set(keys).intersection(map(_identity, training))
        return [key in found for key in keys]

    def doubts(self, settings: Settings) -> list[str]:
        if settings.labels_as_written or not isinstance(self.task, LabelTask):
            return []
        first = self.training[0].rows[0]
        kind, _, column = first.label_role.partition(":")
        writes = _class_for(self.config, "CAUSAL_LM") in (self.config.architectures or ())
        if writes and kind == "score" and first.pair is None and not settings.score_column:
            return [
                f"The column {column!r} may be what to predict, or may only rate plain text. Name it with "
                "--score-column, or with --ignore-column."
            ]
        if self.task.format.problem != ONE:
            return spelling_doubts(list(self.task.classes), several=True)
        return label_doubts([row.label for each in self.training for row in each.rows if row.label], of_texts=True)


def _identity(row: Text) -> tuple[str, ...]:
    """What a row says, without the white space that differs from one export to another."""
    turns = [f"{turn['role']} {turn['content']} {turn.get('tool_calls', '')}" for turn in row.messages or ()]
    return tuple(" ".join((part or "").split()) for part in (row.text, row.pair, row.label, row.target, *turns))


def open_texts(settings: Settings, was_labelled: bool | None, learns: bool = True) -> TextDataset:
    """Read the rows and the model's description. Unless it `learns`, a classifier keeps the labels that it has."""
    name = settings.model
    config = adapted_config(name)
    settings.refuse(_OF_SPEECH, f"is for recordings, and {name} takes text.")
    if not any(_class_for(config, task) for task in ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SEQUENCE_CLASSIFICATION")):
        raise ModelError(
            f"This command takes a speech recogniser or a text model, and {name} is a {config.model_type} model. "
            "Train it in Python, with parallel_trainer or ParallelModel."
        )
    tokens = _tokens(config, settings)
    sets = _read(settings, was_labelled, learns)
    sets = _instructions(sets, as_chats=bool(tokens.tokenizer.chat_template) and not config.is_encoder_decoder)
    count = len(settings.data)
    kind = sets[0].rows[0].kind
    if was_labelled not in (None, kind == "labels"):
        raise OptionError(f"The run in {settings.output} does not learn {kind}. Resume it with the same columns.")
    if settings.pack and (kind == "labels" or config.is_encoder_decoder):
        raise OptionError("--pack is for a causal model that learns to write. Leave it out.")
    if settings.multi_label and kind != "labels":
        raise OptionError(f"--multi-label is for labels, and the data has {kind}. Name them with --label-column.")
    task: Task
    if kind == "labels":
        task = labelling = _label_task(config, tokens, sets, settings, learns)
        sets = sets if labelling.format.allows_none else list(map(_without_blank_labels, sets))
        require_rows(sets[:count])
        learned = {ONE: "labels", SEVERAL: "several labels each", SCORES: "scores"}[labelling.format.problem]
    else:
        task = _writing_task(kind, config, tokens, settings)
        learned = kind
    if settings.dropout is not None:
        _set_dropout(config, settings.dropout)
    if settings.pack:
        require_packable(config, task.model_class, name)
    if learns:
        logger.info("The rows have %s, so the model is a %s.", learned, task.model_class)
    trainable = _trainable(config, task, settings)
    return TextDataset(config, task, kind == "labels", sets[:count], sets[count:], trainable, "rows", kind)


def _read(settings: Settings, was_labelled: bool | None, learns: bool) -> list[Listing[Text]]:
    """The training sets, and then the held-out ones."""
    columns = settings.columns
    if was_labelled is False:  # 0.2.0 took texts beside these for plain text.
        columns = replace(columns, ignore=(*columns.ignore, *LAST_RESORTS))
    training = [read_texts(path, columns, "train" if learns else None) for path in settings.data]
    require_rows(training)
    return [*training, *(read_texts(path, columns) for path in settings.eval_data)]


def _instructions(sets: list[Listing[Text]], as_chats: bool) -> list[Listing[Text]]:
    """Beside chats, texts with targets are chats too. A model that takes no chats gets instructions as texts."""
    if not any(row.messages for each in sets for row in each.rows):
        return sets

    def converted(row: Text) -> Text:
        if row.target is None:
            return row
        if as_chats:
            return row._replace(text=None, target=None, messages=row.messages or exchange(row.text, row.target))
        return row._replace(messages=None)

    return [replace(each, rows=list(map(converted, each.rows))) for each in sets]


def _without_blank_labels(listing: Listing[Text]) -> Listing[Text]:
    blank = [Problem(row.listed_in, row.row, "it has no label.") for row in listing.rows if row.label == ""]
    return replace(listing, rows=[row for row in listing.rows if row.label != ""], problems=[*listing.problems, *blank])


def _set_dropout(config: PreTrainedConfig, dropout: float) -> None:
    for each in configs_in(config):
        fields = vars(each)
        for name, value in fields.items():
            if type(value) in (float, int) and value < 1 and re.search("dropout|pdrop", name):
                fields[name] = dropout


def _class_for(config: PreTrainedConfig, task: str) -> str | None:
    return getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").get(config.model_type)


def _tokens(config: PreTrainedConfig, settings: Settings) -> Tokens:
    has_own = Path(settings.model, "tokenizer_config.json").exists()
    source = settings.model if has_own else base_of(settings.model) or settings.model
    tokenizer = load_part(transformers.AutoTokenizer, source, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise ModelError(f"{settings.model} has no tokenizer. Save the model's tokenizer into its folder.")
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    positions = positions if positions and positions > 0 else None
    if positions and 0 < positions - tokenizer.model_max_length <= 2:  # Some tables start after the padding's entry.
        positions = tokenizer.model_max_length
    if settings.max_length is None and positions:
        return Tokens(tokenizer, positions, "the model takes", min(positions, BLOCK))
    if settings.max_length is None:
        return Tokens(tokenizer, _UNLIMITED, "--max-length is")
    if positions and settings.max_length > positions:
        raise OptionError(
            f"--max-length can be at most the model's {positions:,} positions, not {settings.max_length}."
        )
    return Tokens(tokenizer, settings.max_length, "--max-length is", settings.max_length)


def _label_task(
    config: PreTrainedConfig, tokens: Tokens, sets: Sequence[Listing[Text]], settings: Settings, learns: bool
) -> LabelTask:
    model_class = _class_for(config, "SEQUENCE_CLASSIFICATION")
    has_head = model_class in (config.architectures or ())
    if not model_class or not (learns or has_head):
        raise ModelError(
            f"The data has labels, and {settings.model} {'cannot be' if learns else 'is not'} a classifier."
        )
    role = sets[0].rows[0].label_role
    trained = [row.label for each in sets[: len(settings.data)] for row in each.rows if row.label]
    held_out = [row.label for each in sets[len(settings.data) :] for row in each.rows if row.label]
    problem = LabelFormat.of(trained, role, _problem(config if has_head else None, settings, learns)).problem
    form = LabelFormat.of(trained + held_out, role, problem)
    if learns:
        known = list(map(str, config.id2label.values())) if has_head else []
        outputs = form.outputs(set(trained), role, known)
        name_classes(config, outputs, model_class, settings, least=1 if problem == SCORES else 2)
    config.problem_type = form.problem
    if tokens.tokenizer.pad_token is None and tokens.tokenizer.eos_token is not None:
        tokens.tokenizer.pad_token = tokens.tokenizer.eos_token
    # A causal model classifies by its last token before these.
    config.pad_token_id = config.get_text_config().pad_token_id = tokens.padding
    model = build_skeleton(config, getattr(transformers, model_class))
    head = [n for n, child in model.named_children() if child is not model.base_model and list(child.parameters())]
    classes = {str(label): number for number, label in sorted(config.id2label.items())}
    return TASKS[form.problem](tokens, model_class, head, classes, form)


def _problem(classifier: PreTrainedConfig | None, settings: Settings, learns: bool) -> str | None:
    """The kind of labels that the flags or the starting `classifier` call for. With None, the labels must show it."""
    if settings.multi_label and settings.score_column:
        raise OptionError("--multi-label is for labels, and --score-column for scores. Give one.")
    own = getattr(classifier, "problem_type", None)
    if classifier is not None and not learns:
        return own or (SCORES if classifier.num_labels == 1 else ONE)
    if settings.multi_label:
        return SEVERAL
    if settings.score_column:
        return SCORES
    if settings.labels_as_written:
        return ONE
    return None if own == ONE else own


def _writing_task(kind: Kind, config: PreTrainedConfig, tokens: Tokens, settings: Settings) -> Task:
    name = settings.model
    if config.is_encoder_decoder and kind == "targets" and (model_class := _class_for(config, "SEQ_TO_SEQ_CAUSAL_LM")):
        return TextToText(tokens, model_class, (), has_encoder=True)
    model_class = _class_for(config, "CAUSAL_LM")
    # An encoder such as BERT has a class for causal modelling too, but was not trained so.
    encoder = _class_for(config, "MASKED_LM") and not getattr(config, "is_decoder", False)
    if not model_class or encoder or config.is_encoder_decoder:
        learnable = "targets or labels" if config.is_encoder_decoder else "labels"
        raise ModelError(
            f"The data has {kind}, and {name} can learn only {learnable}. Name their column with --label-column or "
            "--target-column, or give a model such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if kind == "chats" and not tokens.tokenizer.chat_template:
        raise ModelError(f"The data has chats, and {name} has no chat template. Give its instruction-tuned release.")
    if kind == "targets":
        return TextToText(tokens, model_class, (), has_encoder=False, pack=settings.pack)
    return NextTokens(tokens, model_class, (), pack=settings.pack)


def _trainable(config: PreTrainedConfig, task: Task, settings: Settings) -> Trainable:
    model = build_skeleton(config, getattr(transformers, task.model_class))
    frozen = None
    if settings.freeze_encoder:
        if not (config.is_encoder_decoder or (task.head and not settings.lora)):
            raise OptionError(f"--freeze-encoder would leave nothing of {settings.model} to train, or to adapt.")
        frozen = "*encoder.*" if config.is_encoder_decoder else f"{model.base_model_prefix}.*"
    linears = {
        pattern
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and "*" in (pattern := without_numbers(path)) and not is_expert(path)
        if not (frozen and "encoder." in path) and not path.endswith((".gate", ".router"))
    }
    return Trainable(frozen, "|".join(re.escape(pattern).replace(r"\*", r"\d+") for pattern in sorted(linears)))
