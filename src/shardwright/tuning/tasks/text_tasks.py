"""What can be learned from texts: their next tokens, their labels, or their targets."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwright.errors import DataError
from shardwright.tuning.data.checks import class_of
from shardwright.tuning.data.texts import Text
from shardwright.tuning.tasks.adapters import save_labels
from shardwright.tuning.tasks.scores import Figures, RowResult, label_figures
from shardwright.tuning.tasks.task import IGNORED, Measure, RunStart, SampleSeed, Task
from shardwright.tuning.tasks.tokens import TextExample, Tokens

if TYPE_CHECKING:
    from shardwright.parallel.api.model import ParallelModel
    from shardwright.parallel.step.batches import Batch

_PARTS = 10_000  # A row's ROUGE is counted in these, as errors are whole numbers.
_MOST_NEW_TOKENS = 512
# A character of a script without spaces is a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]|[^\W_]+")


@dataclass
class _TextTask(Task[Text, TextExample]):
    tokens: Tokens
    model_class: str
    head: Sequence[str]

    def check(self, row: Text) -> None:
        self.tokens.require_short(self.example(row, None).ids)

    def batch(self, examples: Sequence[TextExample]) -> Batch:
        return self.tokens.batch(examples)

    def describe(self, folder: Path, trained: bool) -> None:
        self.tokens.tokenizer.save_pretrained(folder)


@dataclass
class NextTokens(_TextTask):
    """The task of going on with a text, or of writing the assistant's turns of a chat."""

    learning_rate = 5e-5
    hub_tag = "text-generation"
    measure = Measure("token_accuracy", "Token accuracy", "errors", "tokens", falls=False)

    def example(self, row: Text, seed: SampleSeed | None) -> TextExample:
        if row.messages is not None:
            example = self.tokens.chat(row.messages, row.tools)
        else:
            ids = self.tokens.ended(self.tokens.encode(row.text or ""))
            example = TextExample(ids, [IGNORED, *ids[1:]])
        if isinstance(example.labels, list) and set(example.labels) == {IGNORED}:
            raise DataError("it has no token to predict.")
        return example

    def evaluate(self, parallel: ParallelModel, batch: Batch, rows: Sequence[Text]) -> list[RowResult]:
        """Rows go one at a time, as the logits are whole. All data-parallel ranks make as many calls."""
        results = []
        for place in range(max(parallel._executor.mesh.dp.all_gather_object(len(rows)))):
            length = int(batch["attention_mask"][place % len(rows)].sum())
            ids = batch["input_ids"][place % len(rows), :length]
            chosen = parallel(input_ids=ids[None]).logits[0, :-1].argmax(-1).cpu()
            wanted = batch["labels"][place % len(rows), 1:length]
            counted = wanted != IGNORED
            results.append({"errors": int((chosen != wanted)[counted].sum()), "tokens": int(counted.sum())})
        return results[: len(rows)]

    def figures(self, results: Sequence[RowResult]) -> Figures:
        errors = sum(result["errors"] for result in results)
        tokens = sum(result["tokens"] for result in results)
        return {"token_accuracy": 1 - errors / tokens, "errors": errors, "tokens": tokens}


@dataclass
class Labels(_TextTask):
    """The task of choosing each text's label among `classes`."""

    learning_rate = 5e-5
    hub_tag = "text-classification"
    measure = Measure("accuracy", "Accuracy", "errors", "rows", falls=False)

    classes: dict[str, int]

    def example(self, row: Text, seed: SampleSeed | None) -> TextExample:
        return TextExample(self.tokens.encode(row.text or ""), class_of(row, self.classes))

    def evaluate(self, parallel: ParallelModel, batch: Batch, rows: Sequence[Text]) -> list[RowResult]:
        logits = parallel(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        names = {number: name for name, number in self.classes.items()}
        chosen = [names[number] for number in logits.argmax(-1).tolist()]
        return [
            {"reference": row.label, "hypothesis": name, "errors": int(name != row.label), "rows": 1}
            for row, name in zip(rows, chosen, strict=True)
        ]

    def figures(self, results: Sequence[RowResult]) -> Figures:
        return label_figures(results)

    def describe(self, folder: Path, trained: bool) -> None:
        super().describe(folder, trained)
        save_labels(folder, self.model_class, self.classes)


@dataclass
class TextToText(_TextTask):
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
            return tokens.chat([{"role": "user", "content": text}, {"role": "assistant", "content": target}])
        prompt = tokens.encode(f"{text}\n")
        answer = tokens.ended(tokens.encode(target, special=False))
        return TextExample(prompt + answer, [IGNORED] * len(prompt) + answer)

    def check(self, row: Text) -> None:
        ids, labels = self.example(row, None)
        self.tokens.require_short(ids)
        self.tokens.require_short(_learned(labels), "its target")

    def begin(self, start: RunStart[Text]) -> dict[str, Any]:
        """A model that does not stop is given the length of the longest held-out target."""
        lengths = (len(_learned(self.example(row, None).labels)) for data in start.held_out for row in data.rows)
        self.most_new_tokens = min(max(lengths, default=1), _MOST_NEW_TOKENS)
        return {}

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
            errors = round(_PARTS * (1 - rouge_l(row.target or "", text)))
            results.append({"reference": row.target, "hypothesis": text, "errors": errors, "parts": _PARTS})
        return results

    def _prompt(self, example: TextExample) -> list[int]:
        assert isinstance(example.labels, list)
        first = next(place for place, label in enumerate(example.labels) if label != IGNORED)
        return example.ids if self.has_encoder else example.ids[:first]

    def figures(self, results: Sequence[RowResult]) -> Figures:
        return {"rouge_l": 1 - sum(result["errors"] for result in results) / (_PARTS * len(results))}


def _learned(labels: list[int] | int) -> list[int]:
    return [label for label in (labels if isinstance(labels, list) else [labels]) if label != IGNORED]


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
