"""Stock models as `Network`s: one class for each way of writing a text."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from shardwright.common.cpu import use_threads
from shardwright.common.cuda import varying_attention
from shardwright.errors import ModelError
from shardwright.speech.audio import SAMPLE_RATE
from shardwright.speech.devices import settle
from shardwright.speech.options import RuntimeOptions, TranscribeOptions
from shardwright.speech.recognizer.languages import known_languages
from shardwright.speech.recognizer.protocol import Network, Token, Utterance
from shardwright.speech.stock.loading import explained, load_model, load_processor, recogniser_class
from shardwright.speech.stock.packed import pack_model
from shardwright.speech.stock.requests import Requests
from shardwright.speech.stock.spelling import keep_only, spell

_TOKENS_A_SECOND = 20  # More are a loop, or a script of several tokens a letter. Either way the window is split.
_SPARE_TOKENS = 32
_UNREACHED = 1.0  # A transducer that stops so many seconds before the end has run out of steps.


def load(folder: Path, name: str, options: RuntimeOptions) -> Network:
    """Load the model in `folder`, and prove on a second of sound that it runs."""
    options = settle(options)
    use_threads()
    with explained(name):
        model_class, kind = recogniser_class(folder, name)
        processor = load_processor(folder, name, kind)
        model = load_model(model_class, folder, name, options)
        pack_model(model, options, stepwise=kind != "ctc")
        network = _NETWORKS[kind](model, processor, name, options, known_languages(folder))
        language = None
        if network.needs_language:
            language = "en" if "en" in (network.languages or {"en"}) else min(network.languages or ())
        noise = np.random.default_rng(0).normal(0, 0.01, SAMPLE_RATE).astype(np.float32)
        network.recognize([Utterance(noise, language, TranscribeOptions(max_new_tokens=2))])
    return network


class StockNetwork(Network):
    """Each utterance runs alone. Many stock models hear the padding of a batch, so their text would depend on it."""

    window_seconds = 30.0
    batches = False
    timed = True

    def __init__(
        self, model: Any, processor: Any, name: str, options: RuntimeOptions, languages: frozenset[str] | None
    ) -> None:
        self.model = model
        self.processor = processor
        self.name = name
        self.options = options
        self.device = model.device
        self._requests = Requests(processor, model, name)
        self.languages = self._requests.languages or languages
        self.needs_language = self._requests.needs_language
        self.honours = self._requests.honours

    @torch.inference_mode()
    def recognize(self, utterances: Sequence[Utterance]) -> list[list[Token]]:
        return [self._alone(utterance) for utterance in utterances]

    def _alone(self, utterance: Utterance) -> list[Token]:
        gpus = [self.device.index] if self.device.type == "cuda" else []
        with varying_attention(self.device), torch.random.fork_rng(gpus):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
                generator.manual_seed(0)  # Some encoders add noise.
            return self._tokens(utterance, self._requests.inputs(utterance))

    def _tokens(self, utterance: Utterance, inputs: dict[str, Any]) -> list[Token]:
        raise NotImplementedError

    def _spell(self, ids: Sequence[int]) -> list[str]:
        # The tokenizers of timed models would collapse repeats once more.
        keywords = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        if self.timed:
            keywords["group_tokens"] = False
        return spell(ids, lambda part: self.processor.tokenizer.decode(list(part), **keywords))

    def _timed(self, ids: Tensor, first: Tensor, last: Tensor, logprobs: Tensor, frame: float) -> list[Token]:
        """Tokens that take the frames from `first` to before `last`, each of `frame` seconds."""
        fields = (ids.tolist(), self._spell(ids.tolist()), (first * frame).tolist(), (last * frame).tolist())
        return [Token(*each) for each in zip(*fields, logprobs.tolist(), strict=True)]

    def _require_numbers(self, scores: Tensor) -> None:
        if scores.isnan().any():
            advice = "Use dtype='bf16' or 'fp32'." if self.options.dtype == "fp16" else "Its weights may be damaged."
            raise ModelError(f"{self.name} gives values that are not numbers in {self.options.dtype}. {advice}")


class Ctc(StockNetwork):
    """It takes the likeliest token of each frame, and then leaves out repeats and blanks."""

    def _tokens(self, utterance: Utterance, inputs: dict[str, Any]) -> list[Token]:
        scores, path = self.model(**inputs).logits[0].float().log_softmax(-1).max(-1)
        self._require_numbers(scores)
        ids, counts = path.cpu().unique_consecutive(return_counts=True)
        last = counts.cumsum(0)
        first = last - counts
        logprobs = torch.segment_reduce(scores.cpu(), "max", lengths=counts)
        # Tuned wav2vec2 models often keep the config of their base, so the tokenizer knows the blank better.
        kept = ids != getattr(self.model.config, "blank_token_id", self.processor.tokenizer.pad_token_id)
        frame = len(utterance.samples) / SAMPLE_RATE / len(path)
        return self._timed(ids[kept], first[kept], last[kept], logprobs[kept], frame)


class Transducer(StockNetwork):
    """Its `generate` gives a token or a blank for each step, and the frames that the step went on by."""

    def _tokens(self, utterance: Utterance, inputs: dict[str, Any]) -> list[Token]:
        config = self.model.config
        extractor = self.processor.feature_extractor
        frame = extractor.hop_length / extractor.sampling_rate * config.encoder_config.subsampling_factor
        seconds = len(utterance.samples) / SAMPLE_RATE
        scores = _Scores(1)
        limit = config.max_symbols_per_step * math.ceil(seconds / frame + 1)
        output = self.model.generate(**inputs, max_new_tokens=limit, logits_processor=LogitsProcessorList([scores]))
        logprobs = scores.along(output.sequences[0].tolist())
        self._require_numbers(logprobs)
        ids = output.sequences[0, scores.prompt :].cpu()
        durations = output.durations[0, scores.prompt :].cpu()
        first = durations.cumsum(0) - durations
        kept = ids != config.blank_token_id
        tokens = self._timed(ids[kept], first[kept], (first + durations.clamp(min=1))[kept], logprobs[kept], frame)
        return _marked(tokens, int(durations.sum()) * frame < seconds - _UNREACHED)


class Generative(StockNetwork):
    """An encoder-decoder, or a language model that reads the sound in its prompt."""

    timed = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.honours |= {"beam_size", "max_new_tokens", "repetition_penalty", "no_repeat_ngram_size"}
        self.model.generation_config.update(max_length=None, max_new_tokens=None, do_sample=False)
        self.model.generation_config.update(temperature=None, top_k=None, top_p=None)
        text = self.model.config.get_text_config(decoder=True)
        sizes = (getattr(text, key, None) for key in ("max_target_positions", "max_text_positions"))
        self._positions = next(filter(None, sizes), getattr(text, "max_position_embeddings", None) or math.inf)

    def _tokens(self, utterance: Utterance, inputs: dict[str, Any]) -> list[Token]:
        options = utterance.options
        prompt = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        room = self._positions - (2 if prompt is None else prompt.shape[1])
        usual = round(_TOKENS_A_SECOND * len(utterance.samples) / SAMPLE_RATE) + _SPARE_TOKENS
        limit = max(min(options.max_new_tokens or usual, room), 1)
        search: dict[str, Any] = {"num_beams": options.beam_size, "max_new_tokens": limit}
        for key in ("repetition_penalty", "no_repeat_ngram_size"):  # Unless one is given, the model's own holds.
            if getattr(options, key) != getattr(TranscribeOptions, key):
                search[key] = getattr(options, key)
        scores = _Scores(options.beam_size)
        output = self.model.generate(**inputs, **search, logits_processor=LogitsProcessorList([scores]))
        sequence = getattr(output, "sequences", output)[0].tolist()
        logprobs = scores.along(sequence)
        self._require_numbers(logprobs)
        ids = sequence[scores.prompt :]
        ends = np.atleast_1d(self.model.generation_config.eos_token_id).tolist()
        ids = ids[: next((index for index, token in enumerate(ids) if token in ends), len(ids))]
        fields = zip(ids, self._unframed(ids), logprobs.tolist(), strict=False)
        return _marked([Token(token, text, logprob=logprob) for token, text, logprob in fields], len(ids) >= limit)

    def _unframed(self, ids: list[int]) -> list[str]:
        """What each token adds, once the processor has taken off whatever the model writes around a transcription."""
        pieces = self._spell(ids)
        parameters = inspect.signature(self.processor.decode).parameters
        asked = {"return_format": "transcription_only", "strip_prefix": True}
        if not ids or not (keywords := {key: value for key, value in asked.items() if key in parameters}):
            return pieces
        return keep_only(pieces, self.processor.decode([ids], skip_special_tokens=True, **keywords)[0])


class _Scores(LogitsProcessor):
    """Watches `generate`, whose own record of the scores would keep the whole vocabulary for each step.

    Attributes:
        prompt: The number of tokens that came before the first step.
    """

    def __init__(self, beams: int) -> None:
        self.prompt = 0
        self._candidates = 1 if beams == 1 else 2 * beams
        self._steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.prompt = self.prompt or input_ids.shape[1]
        best = scores.float().log_softmax(-1).topk(min(self._candidates, scores.shape[1]))
        self._steps.append((input_ids[:, self.prompt :].clone(), best.indices, best.values))
        return scores

    def along(self, sequence: list[int]) -> Tensor:
        """The log-probability of each token of `sequence` after the prompt."""
        written = torch.tensor(sequence[self.prompt :], device=self._steps[0][0].device)
        found = []
        for count, (token, (histories, tokens, logprobs)) in enumerate(zip(written, self._steps, strict=False)):
            is_chosen = (histories == written[:count]).all(1, keepdim=True) & (tokens == token)
            found.append(torch.where(is_chosen, logprobs, logprobs.min()).max())
        return torch.stack(found).cpu()


def _marked(tokens: list[Token], cut_short: bool) -> list[Token]:
    return [*tokens[:-1], tokens[-1]._replace(cut_short=True)] if tokens and cut_short else tokens


_NETWORKS = {"ctc": Ctc, "transducer": Transducer, "generative": Generative}
