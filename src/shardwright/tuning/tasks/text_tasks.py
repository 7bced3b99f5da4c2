"""Learning to write: a text's next tokens, the assistant's turns of a chat, or a text's target."""

from __future__ import annotations

import array
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwright.errors import DataError, OptionError
from shardwright.parallel.layout import microbatch_count
from shardwright.tuning.data.texts import Text
from shardwright.tuning.data.turns import exchange
from shardwright.tuning.tasks.packed import packed_batch
from shardwright.tuning.tasks.scores import Figures, RowResult
from shardwright.tuning.tasks.task import IGNORED, Measure, RunStart, SampleSeed, Task
from shardwright.tuning.tasks.tokens import TextExample, Tokens

if TYPE_CHECKING:
    from shardwright.parallel.api.model import ParallelModel
    from shardwright.parallel.step.batches import Batch

PARTS = 10_000  # A row's score, such as its ROUGE, is counted in these.
_MOST_NEW_TOKENS = 512
# A character of a script without spaces is a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]|[^\W_]+")


@dataclass
class TextTask(Task[Text, TextExample]):
    """What all tasks on texts share. With `pack`, a causal model's rows are packed, for so many `microbatches`."""

    tokens: Tokens
    model_class: str
    head: Sequence[str]
    pack: bool = field(default=False, kw_only=True)
    microbatches: int = field(default=1, kw_only=True)

    def begin(self, start: RunStart[Text]) -> dict[str, Any]:
        self.microbatches = microbatch_count(start.parallel._executor.rewritten.design.layout)
        return {}

    def check(self, row: Text) -> None:
        self.tokens.require_short(self.example(row, None).ids)

    def batch(self, examples: Sequence[TextExample]) -> Batch:
        if self.pack and examples:
            return packed_batch(examples, self.tokens.padding, self.tokens.longest, self.microbatches)
        return self.tokens.batch(examples)

    def describe(self, folder: Path, trained: bool) -> None:
        self.tokens.tokenizer.save_pretrained(folder)


@dataclass
class NextTokens(TextTask):
    """The task of going on with a text, or of writing the assistant's turns of a chat."""

    learning_rate = 5e-5
    hub_tag = "text-generation"
    measure = Measure("token_accuracy", "Token accuracy", "errors", "tokens", falls=False)

    def example(self, row: Text, seed: SampleSeed | None) -> TextExample:
        if row.messages is not None:
            example = self.tokens.chat(row.messages, row.tools)
        else:
            ids = list(row.ids) if row.ids else self.tokens.ended(self.tokens.encode(row.text or ""))
            example = TextExample(ids, [IGNORED, *ids[1:]])
        if set(example.labels) == {IGNORED}:
            raise DataError("it has no token to predict.")
        return example

    def check(self, row: Text) -> None:
        example = self.example(row, None)
        if row.messages is not None or self.tokens.block < 2:
            self.tokens.require_short(example.ids)

    def blocks(self, row: Text) -> Sequence[Text]:
        tokens = self.tokens
        if row.messages is not None or 2 * len((row.text or "").encode()) + 2 <= tokens.longest:
            return (row,)
        ids = self.example(row, None).ids
        if len(ids) <= tokens.longest:
            return (row,)
        return [row._replace(text=tokens.decode(each), ids=array.array("i", each)) for each in tokens.blocks(ids)]

    def begin(self, start: RunStart[Text]) -> dict[str, Any]:
        """With other blocks, a checkpoint's step would be another place in the data."""
        blocks = sum(row.ids is not None for data in start.training for row in data.rows)
        if start.saved.get("blocks", blocks) != blocks:
            raise OptionError("This --max-length cuts the texts into other blocks. Resume the run without it.")
        return super().begin(start) | {"blocks": blocks}

    def evaluate(self, parallel: ParallelModel, batch: Batch, rows: Sequence[Text]) -> list[RowResult]:
        """Rows go one at a time, as the logits are whole. All data-parallel ranks make as many calls."""
        results = []
        for place in range(max(parallel._executor.mesh.dp.all_gather_object(len(rows)))):
            alone = self.tokens.batch([self.example(rows[place % len(rows)], None)])
            chosen = parallel(input_ids=alone["input_ids"]).logits[0, :-1].argmax(-1).cpu()
            wanted = alone["labels"][0, 1:]
            counted = wanted != IGNORED
            results.append({"errors": int((chosen != wanted)[counted].sum()), "tokens": int(counted.sum())})
        return results[: len(rows)]

    def figures(self, results: Sequence[RowResult]) -> Figures:
        errors = sum(result["errors"] for result in results)
        tokens = sum(result["tokens"] for result in results)
        return {"token_accuracy": 1 - errors / tokens, "errors": errors, "tokens": tokens}


@dataclass
class TextToText(TextTask):
    """The task of writing each text's target. A model without an encoder goes on from the text."""

    learning_rate = 1e-4
    hub_tag = "text-generation"
    measure = Measure("rouge_l", "ROUGE-L", "errors", "parts", falls=False)

    has_encoder: bool
    most_new_tokens: int = _MOST_NEW_TOKENS

    def example(self, row: Text, seed: SampleSeed | None) -> TextExample:
        tokens = self.tokens
        text = row.text or ""
        target = row.target or ""
        if self.has_encoder:
            return TextExample(tokens.encode(text), tokens.ended(tokens.encode(target, target=True)))
        if tokens.tokenizer.chat_template:
            return tokens.chat(exchange(text, target))
        prompt = tokens.encode(f"{text}\n")
        answer = tokens.ended(tokens.encode(target, special=False))
        return TextExample(prompt + answer, [IGNORED] * len(prompt) + answer)

    def check(self, row: Text) -> None:
        ids, labels, _ = self.example(row, None)
        self.tokens.require_short(ids)
        self.tokens.require_short(_learned(labels), "its target")

    def begin(self, start: RunStart[Text]) -> dict[str, Any]:
        """A model that does not stop is given the length of the longest held-out target."""
        lengths = (len(_learned(self.example(row, None).labels)) for data in start.held_out for row in data.rows)
        self.most_new_tokens = min(max(lengths, default=1), _MOST_NEW_TOKENS)
        return super().begin(start)

    def evaluate(self, parallel: ParallelModel, batch: Batch, rows: Sequence[Text]) -> list[RowResult]:
        prompts = [self._prompt(self.example(row, None)) for row in rows]
        inputs = self.tokens.inputs(prompts, left=not self.has_encoder)
        taken = 0 if self.has_encoder else inputs["input_ids"].shape[1]
        greedy = {"num_beams": 1, "do_sample": False, "min_length": 0, "pad_token_id": self.tokens.padding}
        room = max(min(self.most_new_tokens, self.tokens.longest - taken), 1)
        written = parallel.generate(**inputs, **greedy, max_new_tokens=room)[:, taken:]
        results = []
        for row, ids in zip(rows, written.tolist(), strict=True):
            text = self.tokens.decode(ids)
            errors = round(PARTS * (1 - rouge_l(row.target or "", text)))
            results.append({"reference": row.target, "hypothesis": text, "errors": errors, "parts": PARTS})
        return results

    def _prompt(self, example: TextExample) -> list[int]:
        first = next(place for place, label in enumerate(example.labels) if label != IGNORED)
        return example.ids if self.has_encoder else example.ids[:first]

    def figures(self, results: Sequence[RowResult]) -> Figures:
        return {"rouge_l": 1 - sum(result["errors"] for result in results) / (PARTS * len(results))}


def _learned(labels: list[int]) -> list[int]:
    return [label for label in labels if label != IGNORED]


def rouge_l(reference: str, hypothesis: str) -> float:
    """The F-score of the longest common subsequence of words, without case or punctuation."""
    wanted = _WORD.findall(reference.casefold())
    found = _WORD.findall(hypothesis.casefold())
    lengths = [0] * (len(found) + 1)
    for word in wanted:
        before = lengths.copy()
        for place, other in enumerate(found):
            lengths[place + 1] = before[place] + 1 if word == other else max(before[place + 1], lengths[place])
    return 2 * lengths[-1] / (len(wanted) + len(found)) if wanted or found else float(reference == hypothesis)
