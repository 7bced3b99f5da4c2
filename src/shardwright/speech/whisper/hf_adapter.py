"""The engine behind the interface of a `transformers` Whisper model."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, WhisperConfig, WhisperPreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from shardwright.errors import DataError, OptionError, StorageError
from shardwright.speech.whisper.model import Encoded, Runtime, Slots
from shardwright.speech.whisper.model.assets import Assets


class _Encoder(nn.Module):
    # Whisper's `generate` reads these strides to count frames.
    conv1 = SimpleNamespace(stride=(1,))
    conv2 = SimpleNamespace(stride=(2,))
    main_input_name = "input_features"

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._runtime = runtime

    def forward(
        self,
        input_features: Tensor,
        attention_mask: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> BaseModelOutput:
        """As in the stock encoder, `attention_mask` has no effect."""
        if output_hidden_states:
            raise OptionError("The engine keeps no hidden states. Use the stock model for output_hidden_states.")
        # A merged key weighs as much as its copies, so those give `transformers` its shape and us the same numbers.
        windows = [window.unmerge(window.states, 0) for window in self._runtime.encode(input_features)]
        return BaseModelOutput(last_hidden_state=torch.stack(windows))


class _Memory:
    """The engine's caches for one encoder output, and the tokens that are in them.

    `transformers` hands over whole sequences at each step, and this works out which cached row each one continues.
    So its own cache classes, which change between releases, play no part.
    """

    def __init__(self, runtime: Runtime, states: Tensor, spare: Slots | None) -> None:
        size = (runtime.shape.audio_positions, runtime.shape.width)
        if states.dim() != 3 or states.shape[1:] != size or not len(states):
            raise DataError(f"The encoder's output must be [windows, {size[0]}, {size[1]}], not {list(states.shape)}.")
        # Beam search repeats each window's states. Those rows share one cross cache.
        same = int((states == states[:1]).flatten(1).all(1).cumprod(0).sum())
        repeated = same and len(states) % same == 0 and torch.equal(states, states[::same].repeat_interleave(same, 0))
        self.states = states
        self._beams = same if repeated else 1
        self.slots = spare if spare is not None and spare.beams == self._beams else runtime.slots(self._beams)
        while len(self.slots):
            self.slots.free(len(self.slots) - 1)
        self._used = self.slots.add([Encoded(window) for window in states[:: self._beams]])
        self._cached: Tensor | None = None

    @torch.inference_mode()
    def extend(self, tokens: Tensor, kept: Tensor, heads: list[tuple[int, int]]) -> tuple[Tensor, Tensor | None]:
        """Logits after the last of `tokens`, and cross-attention scores for those that were not cached."""
        by_window = tokens.unflatten(0, (-1, self._beams))
        if self._cached is not None and self._cached.shape[2] == tokens.shape[1] - 1:
            found, parents = (by_window[:, :, None, :-1] == self._cached[:, None]).all(3).max(2)
            if found.all():
                self.slots.reorder(self._used, parents)
                self._cached = by_window.clone()
                if heads:
                    return self.slots.feed(self._used, tokens[:, -1:], heads)
                self.slots.tokens[self._used] = by_window[..., -1]
                return self.slots.step()[self._used].flatten(0, 1)[:, None], None
        if heads or not (by_window == by_window[:, :1]).all():
            return self.read(tokens, kept, heads)
        prompts = [row[mask].tolist() for row, mask in zip(tokens[:: self._beams], kept[:: self._beams], strict=True)]
        (logits,) = self.slots.prefill(self._used, prompts)
        self._cached = by_window.clone()
        return logits.repeat_interleave(self._beams, 0)[:, None], None

    def read(self, tokens: Tensor, kept: Tensor, heads: list[tuple[int, int]]) -> tuple[Tensor, Tensor | None]:
        """Logits and scores for all of `tokens`, from empty caches. Padding is moved to the end and back."""
        order = (~kept).int().argsort(dim=1, stable=True)
        self.slots.truncate(self._used)
        logits, scores = self.slots.feed(self._used, tokens.gather(1, order), heads)
        self._cached = tokens.unflatten(0, (-1, self._beams)).clone() if kept.all() else None
        if self._cached is None:
            back = order.argsort(1)[:, :, None]
            logits = logits.take_along_dim(back, 1)
            scores = None if scores is None else scores.take_along_dim(back[:, None], 2)
        return logits, scores


class WhisperForConditionalGeneration(WhisperGenerationMixin, WhisperPreTrainedModel):
    """An engine that `generate` and the speech pipeline can drive. It has no parameters and cannot be trained.

    It bears the stock class's name because pipelines check a model by that name.
    """

    def __init__(self, runtime: Runtime, assets: Assets) -> None:
        positions = runtime.shape.text_positions
        super().__init__(WhisperConfig.from_dict(assets.config | {"max_target_positions": positions}))
        self.generation_config = GenerationConfig.from_dict(dict(assets.generation))
        self.generation_config.max_length = min(self.generation_config.max_length or positions, positions)
        self.model = SimpleNamespace(encoder=_Encoder(runtime), config=self.config)
        self._runtime = runtime
        self._memory: _Memory | None = None
        self.eval()

    @property
    def device(self) -> torch.device:
        """The decoder's device."""
        return self._runtime.device

    @property
    def dtype(self) -> torch.dtype:
        """The type of the features that go in and the logits that come out."""
        return torch.float32

    def get_encoder(self, modality: str | None = None) -> nn.Module:
        """A module from `input_features` to an output with `last_hidden_state`."""
        return self.model.encoder

    def save_pretrained(self, *args: object, **kwargs: object) -> NoReturn:
        """Refused: there are no `transformers` weights here."""
        raise StorageError("This model is a view of an engine. Save it with engine.export(folder).")

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        # Private in transformers, and the only way to stop `generate` from making a cache that would stay empty.
        return False

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: object) -> dict[str, Any]:
        """One step's arguments for `forward`: always the whole sequences."""
        names = ("encoder_outputs", "decoder_attention_mask", "use_cache", "output_attentions")
        return {"decoder_input_ids": input_ids, "logits_to_keep": 1, **{name: kwargs.get(name) for name in names}}

    def forward(
        self,
        input_features: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: Any = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        logits_to_keep: int = 0,
    ) -> Seq2SeqLMOutput:
        """The logits after each of `decoder_input_ids`, or after the last `logits_to_keep` of them.

        Of the attention weights, `output_attentions` gives those of cross-attention, which word timestamps need.
        """
        if decoder_input_ids is None or (input_features is None and encoder_outputs is None):
            raise DataError("forward needs decoder_input_ids, and input_features or encoder_outputs.")
        encoded = self.get_encoder()(input_features) if encoder_outputs is None else encoder_outputs
        states = encoded if isinstance(encoded, Tensor) else encoded[0]
        if len(states) != len(decoder_input_ids):
            raise DataError(f"There are {len(states)} windows for {len(decoder_input_ids)} rows of decoder_input_ids.")
        stepping = logits_to_keep == 1
        shape = self._runtime.shape
        if self._memory is None or self._memory.states is not states or not stepping:
            self._memory = _Memory(self._runtime, states, self._memory.slots if self._memory else None)

        tokens = decoder_input_ids.to(self.device)
        mask = torch.ones_like(tokens) if decoder_attention_mask is None else decoder_attention_mask
        layers = range(shape.decoder_layers if output_attentions else 0)
        heads = [(layer, head) for layer in layers for head in range(shape.decoder_heads)]
        run = self._memory.extend if stepping and use_cache is not False else self._memory.read
        logits, scores = run(tokens, mask.to(self.device, torch.bool), heads)
        return Seq2SeqLMOutput(
            logits=logits[:, -logits_to_keep:].to(decoder_input_ids.device, copy=True),
            encoder_last_hidden_state=states,
            decoder_attentions=None if scores is None else (),
            cross_attentions=None if scores is None else scores.softmax(3).split(shape.decoder_heads, 1),
        )
