"""Writing each clip's text with a recogniser other than Whisper: one task for each way of writing a text."""

from __future__ import annotations

import abc
import bisect
import itertools
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.common.processes import Group
from shardwright.errors import DataError
from shardwright.parallel.layers.batch_norm import BATCH_NORMS
from shardwright.parallel.rewrite.skeleton import core_of
from shardwright.parallel.step.batches import Batch, split
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.text.languages import looks_english
from shardwright.store.model_folder import ALL_PROCESSOR_FILES, GENERATION
from shardwright.tuning.data.clips import Clip
from shardwright.tuning.data.subtitles import Cue
from shardwright.tuning.tasks.alphabet import Alphabet
from shardwright.tuning.tasks.scores import Figures, RowResult, transcript_figures, transcript_result
from shardwright.tuning.tasks.stock_frontend import Inputs, StockFrontend
from shardwright.tuning.tasks.task import IGNORED, Measure, RunStart, SampleSeed, Task

if TYPE_CHECKING:
    from shardwright.parallel.api.model import ParallelModel
    from shardwright.tuning.settings import Settings

_TOKENS_A_SECOND = 20  # With the spare ones, the engine's bound on a loop.
_SPARE_TOKENS = 32
_MOST_LOGITS = 2**27  # Half a gigabyte, of which the loss and its gradient make several copies.


@dataclass
class Recognition(Task[Clip, Inputs]):
    """What the tasks share. An example is the model's arguments for one row, without the dimension of rows."""

    learning_rate = 1e-5
    hub_tag = "automatic-speech-recognition"
    measure = Measure("wer", "WER", "word_errors", "words")

    model_class: str
    head: Sequence[str]
    frontend: StockFrontend
    alphabet: Alphabet
    settings: Settings
    _world: Group = field(default_factory=Group, init=False)
    _padding: Inputs = field(default_factory=dict, init=False)
    _scored_as: str | None = field(default=None, init=False)

    @abc.abstractmethod
    def _targets(self, inputs: Inputs, ids: list[int]) -> Inputs:
        """`inputs` with the labels for the text `ids`, and with what the decoder reads."""

    @abc.abstractmethod
    def _write(self, parallel: ParallelModel, batch: Batch, seconds: float) -> list[int]:
        """The tokens of greedy search on a batch of one row. Collective."""

    def _pad_value(self, name: str) -> float:
        return IGNORED if name == "labels" else 0

    def fits(self, recording: Clip, cues: Sequence[Cue]) -> bool:
        """Whether one window's text may hold `cues`."""
        return True

    def check(self, row: Clip) -> None:
        if row.text is None or not (row.text or self.settings.allow_empty_text):
            raise DataError("it has no transcript. If the clip has no speech, add --allow-empty-text.")
        if row.task == "translate":
            raise DataError("it is a translation, and only Whisper is tuned to translate.")
        if self.frontend.needs_language and not self._spoken(row):
            raise DataError("it has no language, and this model must be told one. Add --language.")
        if not self._ids(row) and row.text:
            raise DataError("its transcript has nothing but punctuation that the model lacks.")

    def check_length(self, row: Clip, samples: int) -> None:
        """Raise `DataError` if a row's text cannot be learned from so many `samples`."""

    def _spoken(self, row: Clip) -> str | None:
        return row.language or self.settings.language

    def _ids(self, row: Clip) -> list[int]:
        return self.alphabet.encode(row.reference(self._spoken(row)))

    def begin(self, start: RunStart[Clip]) -> dict[str, Any]:
        self._world = start.world
        self._padding = self.example(start.training[0].rows[0], None)
        unnamed = [row.reference(None) for data in start.held_out for row in data.rows if not self._spoken(row)]
        self._scored_as = "en" if unnamed and looks_english(unnamed) else None
        model = core_of(start.parallel.module)
        if hasattr(model, "freeze_feature_encoder"):  # Else it asks for the gradient of the sound.
            model.freeze_feature_encoder()
        if not self.settings.train_batch_norm:
            for module in model.modules():
                if isinstance(module, BATCH_NORMS):
                    module.eval().train = lambda mode=True, norm=module: norm  # type: ignore[method-assign]
        return {}

    def example(self, row: Clip, seed: SampleSeed | None) -> Inputs:
        samples = self.frontend.load(row)
        speed = self.frontend.speed(samples, seed)
        if speed > 1:
            try:
                self.check_length(row, math.floor(len(samples) / speed) - 1)
            except DataError:
                speed = 1.0
        return self._targets(self.frontend.inputs(samples, self._spoken(row), seed, speed), self._ids(row))

    def batch(self, examples: Sequence[Inputs]) -> Batch:
        """Many of these models hear their padding, so every rank pads as the global batch would be. Collective."""
        own = [{name: tensor.shape for name, tensor in example.items()} for example in examples]
        shapes = [each for share in self._world.all_gather_object(own) for each in share]
        batch = {}
        for name, like in self._padding.items():
            shape = [max(*sizes, 1) for sizes in zip(*(each[name] for each in shapes), strict=True)]
            value = self.frontend.padding if like.is_floating_point() else self._pad_value(name)
            batch[name] = like.new_full((len(examples), *shape), value)
            for place, example in enumerate(examples):
                batch[name][place][tuple(slice(size) for size in example[name].shape)] = example[name]
        return batch

    def evaluate(self, parallel: ParallelModel, batch: Batch, rows: Sequence[Clip]) -> list[RowResult]:
        """Each clip is heard alone, as in the engine. A rank with fewer than another hears its last one again."""
        results = []
        for place in range(max(self._world.all_gather_object(len(rows)))):
            row = rows[min(place, len(rows) - 1)]
            samples = self.frontend.load(row)
            spoken = self._spoken(row)
            alone = {name: tensor[None] for name, tensor in self.frontend.inputs(samples, spoken).items()}
            text = self.alphabet.decode(self._write(parallel, alone, len(samples) / SAMPLE_RATE))
            errors = transcript_result(row.reference(spoken), text, spoken or self._scored_as)
            results.append(errors | {"spoken_language": spoken, "detected_language": None})
        return results[: len(rows)]

    def figures(self, results: Sequence[RowResult]) -> Figures:
        return transcript_figures(results)

    def describe(self, folder: Path, trained: bool) -> None:
        tokenizer = self.alphabet.tokenizer
        for name in {*ALL_PROCESSOR_FILES, GENERATION, *tokenizer.vocab_files_names.values()}:
            if (self.frontend.folder / name).exists():
                shutil.copyfile(self.frontend.folder / name, folder / name)
        if self.alphabet.of_letters:
            tokenizer.save_pretrained(folder)


@dataclass
class Ctc(Recognition):
    """A model that gives each frame a token or a blank.

    Attributes:
        shortest: The length of the shortest input that gives one frame, two frames, and so on.
        blank: The token of a frame that writes nothing.
        no_label: What pads the labels.
    """

    shortest: Sequence[int]
    blank: int
    no_label: int

    def check_length(self, row: Clip, samples: int) -> None:
        """Without a frame for each token the loss is infinite, and some models then take it for zero."""
        ids = self._ids(row)
        needed = len(ids) + sum(before == after for before, after in itertools.pairwise(ids))
        if needed > (frames := bisect.bisect_right(self.shortest, self.frontend.length(samples))):
            raise DataError(
                f"its transcript needs {needed} of the model's frames, and its {samples / SAMPLE_RATE:.2f} s of sound "
                f"give {frames}. See whether the text belongs to this clip."
            )

    def terms(self, batch: Batch) -> int:
        return len(batch["labels"])

    def mean_loss(self, loss: float, rows: int) -> float:
        return loss / rows if self.frontend.config.ctc_loss_reduction == "sum" else loss

    def _targets(self, inputs: Inputs, ids: list[int]) -> Inputs:
        return inputs | {"labels": torch.tensor(ids, dtype=torch.long)}

    def _pad_value(self, name: str) -> float:
        return self.no_label if name == "labels" else 0

    def _write(self, parallel: ParallelModel, batch: Batch, seconds: float) -> list[int]:
        path = parallel(**batch).logits[0].argmax(-1).unique_consecutive()
        return path[path != self.blank].tolist()


@dataclass
class Transducer(Recognition):
    """A model that, at each frame, writes tokens until it moves on."""

    def check(self, row: Clip) -> None:
        super().check(row)
        if not row.text:
            raise DataError("it has no text, and a transducer's loss is divided by the length of that.")

    def batch(self, examples: Sequence[Inputs]) -> Any:
        """The model scores every token for each pair of a frame and a label, so long clips go in microbatches."""
        whole = super().batch(examples)
        config = self.frontend.config
        frames = whole["input_features"].shape[1] / config.encoder_config.subsampling_factor
        rows = max(int(_MOST_LOGITS / (frames * whole["decoder_input_ids"].shape[1] * config.vocab_size)), 1)
        if rows >= len(examples) or self.settings.train_batch_norm:
            return whole
        return split(whole, len(examples), math.ceil(len(examples) / rows))

    def terms(self, batch: Any) -> int:
        return sum(len(part["labels"]) for part in (batch if isinstance(batch, list) else [batch]))

    def _targets(self, inputs: Inputs, ids: list[int]) -> Inputs:
        read = torch.tensor([self.frontend.config.blank_token_id, *ids])
        return inputs | {"decoder_input_ids": read, "labels": read[1:]}

    def _pad_value(self, name: str) -> float:
        """The loss finds the length of a row's text from a token that pads it."""
        return self.frontend.config.pad_token_id if name == "labels" else 0

    def _write(self, parallel: ParallelModel, batch: Batch, seconds: float) -> list[int]:
        config = self.frontend.config
        frames = batch["input_features"].shape[1] // config.encoder_config.subsampling_factor + 2
        written = parallel.generate(**batch, max_new_tokens=config.max_symbols_per_step * frames).sequences[0]
        return written[written != config.blank_token_id].tolist()


class Framing(NamedTuple):
    """How a decoder's text is framed.

    Attributes:
        start: The token that `generate` puts first.
        forced: The token that it forces after that, if any.
        ends: The tokens that end a text. The first is learned.
        positions: The most tokens in all.
        shifts: Whether the loss takes the labels where the decoder reads them, and not where it writes them.
    """

    start: int
    forced: Sequence[int]
    ends: Sequence[int]
    positions: float
    shifts: bool


@dataclass
class EncoderDecoder(Recognition):
    """A model that writes its text token by token, after whatever prompt its processor gives it."""

    framing: Framing

    def fits(self, recording: Clip, cues: Sequence[Cue]) -> bool:
        try:
            tokens = sum(len(self.alphabet.encode(cue.text)) for cue in cues)
        except DataError:  # `check` names the cause.
            return True
        return tokens + _SPARE_TOKENS <= self.framing.positions

    def check(self, row: Clip) -> None:
        super().check(row)
        inputs = self.frontend.inputs(np.zeros(1, np.float32), self._spoken(row))
        if (count := len(self._targets(inputs, self._ids(row))["labels"])) > self.framing.positions:
            raise DataError(
                f"its transcript takes {count} tokens, and the model's limit is {self.framing.positions}. Split it."
            )

    def _prompt(self, given: Tensor | None) -> list[int]:
        prompt = [] if given is None else given.flatten().tolist()
        return prompt if prompt[:1] == [self.framing.start] else [self.framing.start, *prompt]

    def _targets(self, inputs: Inputs, ids: list[int]) -> Inputs:
        prompt = self._prompt(inputs.get("decoder_input_ids"))
        read = torch.tensor([*prompt, *self.framing.forced, *ids, self.framing.ends[0]])
        labels = read.masked_fill(torch.arange(len(read)) < len(prompt), IGNORED)
        if not self.framing.shifts:
            read = read[:-1]
            labels = labels[1:]
        sound = {name: tensor for name, tensor in inputs.items() if not name.startswith("decoder_")}
        return sound | {"decoder_input_ids": read, "labels": labels}

    def _write(self, parallel: ParallelModel, batch: Batch, seconds: float) -> list[int]:
        prompt = len(self._prompt(batch.get("decoder_input_ids")))
        limit = min(round(_TOKENS_A_SECOND * seconds) + _SPARE_TOKENS, self.framing.positions - prompt - 1)
        output = parallel.generate(**batch, max_new_tokens=limit, max_length=None, num_beams=1, do_sample=False)
        written = getattr(output, "sequences", output)[0, prompt:].tolist()
        return list(itertools.takewhile(lambda token: token not in self.framing.ends, written))
